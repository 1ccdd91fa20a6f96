"""Adapt a user's `transformers` classifiers and zero-shot pipelines to the interface of a scikit-learn estimator.

`transformers` is optional, so its objects are recognized by their attributes.
"""

import copy
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from end2_lightning.pretrained import hub
from end2_lightning.pretrained.text_reader import group_by_length
from end2_lightning.utils.devices import CPU
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.label_names import normalize_label

MAX_ZERO_SHOT_BATCH_SIZE = 32
#: A message lists at most this many classes.
MAX_LISTED_CLASS_COUNT = 10


class TransformersMember:
    """A sequence classification model and its tokenizer, as an ensemble member that takes texts.

    Args:
        model: The model. It is copied, so that the user's model is not put in evaluation mode.
        tokenizer: Its tokenizer.
        source_name: The name of the member in messages.

    Attributes:
        class_names: The names of the model's outputs, or empty if they are only numbered.
        classes_: The user's label for each output. It is set only if the user's labels are among `class_names`.
    """

    classes_: list[Any]

    def __init__(self, model: Any, tokenizer: Any, source_name: str) -> None:
        self.model = copy.deepcopy(model).eval()
        self.tokenizer = tokenizer
        self.source_name = source_name

        output_indices = range(model.config.num_labels)
        output_names = [str(model.config.id2label[index]) for index in output_indices]
        default_names = [f"LABEL_{index}" for index in output_indices]
        self.class_names: list[str] = []
        if len(output_names) != 1 and output_names != default_names:
            self.class_names = [name.removeprefix("LABEL_") for name in output_names]

        if "entailment" in map(normalize_label, output_names):
            raise UserError(
                f"{source_name} classifies pairs of texts. Pass it as pipeline('zero-shot-classification').",
                code="unsupported_member",
            )

    def predict_proba(self, texts: Sequence[str]) -> np.ndarray:
        """Return the class probabilities [N, K] of `texts`. A single output is the probability of the second class."""
        if self.model.config.problem_type == "regression":
            raise UserError(
                f"{self.source_name} was trained for regression. Pass task='regression'.",
                code="task_mismatch",
            )
        logits = self._compute_logits(texts)
        if logits.shape[1] == 1:
            return logits.sigmoid().numpy()
        return logits.softmax(1).numpy()

    def predict(self, texts: Sequence[str]) -> np.ndarray:
        """Return the regression predictions [N, 1] for `texts`."""
        if self.model.config.num_labels > 1:
            raise UserError(
                f"{self.source_name} has several outputs. For regression, pass models with one output.",
                code="task_mismatch",
            )
        return self._compute_logits(texts).numpy()

    @torch.no_grad()
    def _compute_logits(self, texts: Sequence[str]) -> Tensor:
        """Return the logits [N, K] in the order of `texts`. Texts of similar length are batched together."""
        max_tokens = hub.get_max_tokens(self.model, self.tokenizer)
        truncation = {"truncation": max_tokens is not None, "max_length": max_tokens}
        token_ids = self.tokenizer(list(texts), **truncation)["input_ids"]
        lengths = np.array([len(ids) for ids in token_ids])

        can_pad = self._supports_padding()
        if can_pad:
            batches = group_by_length(lengths, self.model.device.type)
        else:
            batches = [np.array([index]) for index in range(len(texts))]

        batch_logits = []
        for indices in batches:
            # A tokenizer without special tokens would encode an empty text as an empty sequence.
            batch_texts = [texts[index] if lengths[index] else " " for index in indices.tolist()]
            batch = self.tokenizer(batch_texts, **truncation, padding=can_pad, return_tensors="pt")
            outputs = self.model(**batch.to(self.model.device))
            if outputs.logits.ndim != 2:
                raise UserError(
                    f"{self.source_name} has an output for each token. Pass a sequence classification model.",
                    code="unsupported_member",
                )
            batch_logits.append(outputs.logits.double().cpu())

        original_order = np.concatenate(batches).argsort()
        return torch.cat(batch_logits)[original_order]

    def _supports_padding(self) -> bool:
        """Return whether padding leaves the logits unchanged. Left padding would shift the tokens' positions."""
        pad_token_id = self.model.config.pad_token_id
        if pad_token_id is None or pad_token_id != self.tokenizer.pad_token_id:
            return False
        return self.tokenizer.padding_side == "right"


class ZeroShotMember:
    """A zero-shot classification pipeline, as an ensemble member that chooses among the user's labels.

    Args:
        pipeline: The pipeline.
        labels: The candidate labels, which must be at least two strings.
        source_name: The name of the member in messages.
    """

    def __init__(self, pipeline: Any, labels: set[Any], source_name: str) -> None:
        are_texts = all(isinstance(label, str) for label in labels)
        if len(labels) < 2 or not are_texts:
            raise UserError(
                f"{source_name} is a zero-shot pipeline, which needs the class names as text. Pass them as classes.",
                code="missing_class_names",
            )
        self.pipeline = pipeline
        self.classes_ = sorted(labels)

    def predict_proba(self, texts: Sequence[str]) -> np.ndarray:
        """Return the probabilities [N, K] of `classes_` for `texts`."""
        batch_size = min(len(self.classes_), MAX_ZERO_SHOT_BATCH_SIZE)
        probabilities = []
        for text in texts:
            result = self.pipeline(
                text if text else " ",  # the pipeline rejects an empty text
                candidate_labels=self.classes_,
                multi_label=False,
                batch_size=batch_size,
            )
            scores = dict(zip(result["labels"], result["scores"], strict=True))
            probabilities.append([scores[name] for name in self.classes_])
        return np.array(probabilities)


def adapt_transformers_members(ensemble: Any, labels: set[Any], device: torch.device = CPU) -> Any:
    """Wrap each member that comes from `transformers`, and leave the other members unchanged.

    Args:
        ensemble: The user's members. A `transformers` member is a model, a pair of a model and its tokenizer, a
            pipeline, or the name or directory of a model.
        labels: The user's distinct labels.
        device: The device for the models that are loaded by name.

    Returns:
        The list of members, or `ensemble` itself if it is not a list, a tuple or a `ModuleList`.
    """
    if not isinstance(ensemble, list | tuple | nn.ModuleList):
        return ensemble

    members = []
    for index, member in enumerate(ensemble):
        if isinstance(member, str | os.PathLike):
            member = _load_classifier(os.fspath(member), device)
        members.append(_adapt_member(member, f"members[{index}]", labels))

    classifiers = [member for member in members if isinstance(member, TransformersMember)]
    _assign_classes(classifiers, labels)
    return members


def _assign_classes(members: list[TransformersMember], labels: set[Any]) -> None:
    """Set `classes_` on `members` if `labels` are their class names, so that their outputs are matched by name."""
    named_members = [member for member in members if member.class_names]
    if not named_members:
        return

    reference = named_members[0]
    normalize = _select_normalizer(reference.class_names)
    reference_keys = [normalize(name) for name in reference.class_names]
    labels_by_key = {normalize(label): label for label in labels}
    are_labels_class_names = labels_by_key.keys() <= set(reference_keys)
    if not are_labels_class_names and any(isinstance(label, str) for label in labels):
        raise UserError(
            f"y has {sorted(labels)[:MAX_LISTED_CLASS_COUNT]}, and {reference.source_name} has "
            f"{reference.class_names[:MAX_LISTED_CLASS_COUNT]}. Use its class names in y.",
            code="class_mismatch",
        )

    # Numeric labels could index the outputs of any member, so they need the same order in all.
    for member in named_members:
        _check_same_classes(member, reference, normalize, ignore_order=are_labels_class_names)
    if not are_labels_class_names:
        return

    for member in members:
        if not member.class_names:
            raise UserError(
                f"{member.source_name} does not name its classes, and {reference.source_name} does. Set its id2label.",
                code="class_mismatch",
            )

    # A class that does not occur in `labels` keeps its name.
    classes_by_key = dict(zip(reference_keys, reference.class_names, strict=True)) | labels_by_key
    for member in named_members:
        member.classes_ = [classes_by_key[normalize(name)] for name in member.class_names]


def _select_normalizer(class_names: list[str]) -> Callable[[object], str]:
    """Return a function that ignores letter case, unless that would merge two `class_names`, such as AA and Aa."""
    normalized_names = set(map(normalize_label, class_names))
    if len(normalized_names) == len(class_names):
        return normalize_label
    return str


def _check_same_classes(
    member: TransformersMember,
    reference: TransformersMember,
    normalize: Callable[[object], str],
    ignore_order: bool,
) -> None:
    """Raise `UserError` unless `member` and `reference` have the same class names under `normalize`."""
    actual = [normalize(name) for name in member.class_names]
    expected = [normalize(name) for name in reference.class_names]
    if ignore_order:
        actual.sort()
        expected.sort()
    if actual != expected:
        raise UserError(
            f"{reference.source_name} has the classes {reference.class_names[:MAX_LISTED_CLASS_COUNT]}, and "
            f"{member.source_name} has {member.class_names[:MAX_LISTED_CLASS_COUNT]}. "
            "Set the same names in config.id2label, and use those names in y.",
            code="class_mismatch",
        )


def _adapt_member(member: object, source_name: str, labels: set[Any]) -> object:
    """Return `member` in an adapter if it comes from `transformers`, and otherwise unchanged."""
    if type(member).__name__ == "ZeroShotClassificationPipeline":
        return ZeroShotMember(member, labels, source_name)

    model, tokenizer = _unpack_model_and_tokenizer(member)
    config: Any = getattr(model, "config", None)
    if hasattr(member, "predict_proba") or not hasattr(config, "id2label"):
        return member

    applies_sigmoid = _is_sigmoid_pipeline(member)
    if config.num_labels > 1 and (
        applies_sigmoid or config.problem_type == "multi_label_classification"
    ):
        raise UserError(
            f"{source_name} assigns several labels to each text. Pass classifiers that choose one class.",
            code="unsupported_member",
        )

    if tokenizer is None:
        tokenizer = _load_default_tokenizer(model)
    if tokenizer is None:
        raise UserError(
            f"The tokenizer of {source_name} cannot be found. Pass that member as a pair, (model, tokenizer).",
            code="missing_tokenizer",
        )
    return TransformersMember(model, tokenizer, source_name)


def _unpack_model_and_tokenizer(member: object) -> tuple[Any, Any]:
    """Return the model and the tokenizer of a pair or a pipeline, or else `member` itself and None."""
    model = getattr(member, "model", None)
    tokenizer = getattr(member, "tokenizer", None)
    if isinstance(member, tuple):
        if len(member) != 2:
            return member, None
        model, tokenizer = member

    if tokenizer is None:
        return member, None
    return model, tokenizer


def _is_sigmoid_pipeline(member: object) -> bool:
    """Return whether `member` is a pipeline that applies a sigmoid, which its model's config need not show."""
    postprocess_options = getattr(member, "_postprocess_params", {})
    function_name = str(postprocess_options.get("function_to_apply"))
    return "sigmoid" in function_name.lower()


def _load_default_tokenizer(model: Any) -> object | None:
    """Return the tokenizer that is stored where `model` was loaded from, or None if there is none."""
    if not model.name_or_path:
        return None
    try:
        return hub.load_tokenizer(str(model.name_or_path))
    except UserError:
        return None


def _load_classifier(name: str, device: torch.device) -> tuple[Any, Any]:
    """Return the fine-tuned classifier `name`, a hub name or a directory, on `device`, and its tokenizer."""
    model_directory = hub.resolve_model_directory(name)
    with hub.wrap_library_errors(name):
        from transformers import AutoModelForSequenceClassification

        model, loading_info = AutoModelForSequenceClassification.from_pretrained(
            model_directory,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    if loading_info["missing_keys"]:
        raise UserError(
            f"{name} has no trained classifier on its encoder. Name a fine-tuned model.",
            code="unsupported_member",
        )
    return model.to(device), hub.load_tokenizer(name)
