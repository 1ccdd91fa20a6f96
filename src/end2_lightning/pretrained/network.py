"""`net=pretrained`: a timm or Hugging Face encoder with a new head."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from end2_lightning.data.input_kind import InputKind
from end2_lightning.models.layers import FullPrecisionHead
from end2_lightning.pretrained import hub
from end2_lightning.pretrained.backbone_selection import choose_backbone, describe_backbone
from end2_lightning.pretrained.backbones import ImageEncoder, TextEncoder
from end2_lightning.pretrained.text_input import MAX_TOKENS
from end2_lightning.utils.errors import UserError, create_invalid_choice_error
from end2_lightning.utils.named_inputs import Inputs

TUNE_MODES = ("head", "top", "all")
#: The fraction of a backbone's parameter tensors, counted from its output, that `tune=top` trains.
TOP_FRACTION = 1 / 3
TRAINABLE_FRACTION_BY_MODE = {"head": 0, "top": TOP_FRACTION, "all": 1}
HEAD_WIDTH = 256
# Embeddings are centered and scaled to this RMS norm, so that one learning rate suits the head of any backbone.
EMBEDDING_NORM = 6.0
# The RMS norm is clamped to this fraction of the mean embedding's norm, plus `NORM_EPSILON`.
MIN_RELATIVE_NORM = 0.01
NORM_EPSILON = 1e-6
PREPARATION_BATCH_SIZE = 16
#: The valid type and the minimum of each optional numeric setting.
NUMERIC_SETTINGS: dict[str, tuple[tuple[type[float], ...], float]] = {
    "max_tokens": ((int,), 4),
    "image_size": ((int,), 16),
    "backbone_rate": ((int, float), 1e-9),
}


class NoDropout(nn.Identity):
    """Replaces a backbone's dropout, which is slow on a CPU and has no fixed mask for MC dropout."""

    # Some attention layers read the rate from their dropout module.
    p = 0.0


class PretrainedNetwork(nn.Module):
    """Maps tokenized texts, or images [B, C, H, W], to outputs [B, O].

    The constructor uses random weights and reads no files. `prepare` loads the pretrained weights.

    Args:
        input_shape: The shape of one encoded input.
        output_size: The number of outputs, O.
        name: A model on the Hugging Face hub, or a directory. Of `A|B`, the first that supports the data is used.
        backbone: The model's description, from `infer_settings`.
        tune: `all` fine-tunes the backbone under a linear head. `top` fine-tunes only its last third, with frozen batch
            norm statistics. `head` freezes it, under a head with one hidden layer.
        dropout: The dropout rate before the last layer.
        backbone_rate: The backbone's learning rate as a fraction of the head's. The default depends on the model.
        max_tokens: The window size for texts. `infer_settings` applies it to `backbone`.
        image_size: The input resolution of a fine-tuned backbone, by default the model's. `infer_settings` applies
            it to `backbone`.
    """

    prefers_bf16 = True
    preparation_row_count = 64

    encoder: TextEncoder | ImageEncoder
    hidden: nn.Module
    centre: Tensor
    gain: Tensor

    def __init__(
        self,
        input_shape: Sequence[int],
        output_size: int,
        name: str,
        backbone: Mapping[str, Any],
        tune: str = "all",
        dropout: float = 0.0,
        backbone_rate: float | None = None,
        max_tokens: int = MAX_TOKENS,
        image_size: int | None = None,
    ) -> None:
        super().__init__()
        self.name = name
        self.tune = tune
        self.is_frozen = tune == "head"

        with hub.wrap_library_errors(name):
            if "tokenizer" in backbone:
                self.encoder = TextEncoder(backbone)
            else:
                self.encoder = ImageEncoder(backbone, input_shape)
        _remove_dropout(self.encoder)

        # The default depends on the number of trainable parameters before freezing.
        if not backbone_rate:
            backbone_rate = self.encoder.get_default_lr_factor(only_top=tune == "top")
        self.backbone_rate = backbone_rate
        _freeze_lower_layers(self.encoder, TRAINABLE_FRACTION_BY_MODE[tune])

        embedding_size = backbone.get("width", 1)
        self.register_buffer("centre", torch.zeros(embedding_size))
        self.register_buffer("gain", torch.ones(()))
        if self.is_frozen:
            self.hidden = nn.Sequential(nn.Linear(embedding_size, HEAD_WIDTH), nn.ReLU())
            feature_count = HEAD_WIDTH
        else:
            self.hidden = nn.Identity()
            feature_count = embedding_size
        self.dropout = nn.Dropout(dropout)
        self.head = FullPrecisionHead(feature_count, output_size)
        self._set_lr_factors()

    @classmethod
    def infer_settings(
        cls, spec: Mapping[str, Any], key: str, kind: InputKind, sample: Inputs
    ) -> dict[str, Any]:
        """Return the constructor arguments that depend on the training data.

        Args:
            spec: The network's configuration.
            key: The config key of `spec`, for messages.
            kind: The fitted input kind.
            sample: Raw training inputs.

        Returns:
            `name` and `backbone`, and `backbone_rate` for a text model with `tune=top`.
        """
        candidate_names = validate_backbone_spec(spec, key).split("|")
        name = choose_backbone(kind, candidate_names, sample)
        backbone = describe_backbone(kind, name, spec, sample, key)
        input_kind = kind.adapt_to_network({"backbone": backbone})

        # Model configs have no common key for the embedding size, so it is measured.
        with torch.random.fork_rng(devices=[]), torch.no_grad(), hub.wrap_library_errors(name):
            network = cls(input_kind.input_shape, 1, name, backbone)
            encoder = network.encoder.eval()
            embeddings = encoder(input_kind(sample[:1]))
            embedding_size = embeddings.shape[1]

        arguments: dict[str, Any] = {
            "name": name,
            "backbone": backbone | {"width": embedding_size},
        }
        if isinstance(encoder, TextEncoder) and spec.get("tune") == "top":
            # As an explicit argument, the rate becomes part of the cache keys.
            backbone_rate = spec.get("backbone_rate")
            if not backbone_rate:
                backbone_rate = encoder.get_default_lr_factor(only_top=True)
            arguments["backbone_rate"] = backbone_rate
        return arguments

    def load_pretrained(self) -> None:
        """Load the backbone's weights from its directory, or from the hub."""
        directory = hub.resolve_model_directory(self.name)
        with torch.random.fork_rng(devices=[]), hub.wrap_library_errors(self.name):
            # Unused layers that the checkpoint lacks are initialized at random.
            torch.default_generator.manual_seed(0)
            self.encoder.load_pretrained(directory)

    @torch.no_grad()
    def prepare(self, sample: Inputs) -> None:
        """Load the pretrained weights, and fit `centre` and `gain` to the encoded training inputs `sample`."""
        self.load_pretrained()
        self.eval()
        embeddings = []
        for start in range(0, len(sample), PREPARATION_BATCH_SIZE):
            batch = sample[start : start + PREPARATION_BATCH_SIZE]
            embeddings.append(self.encoder(batch))
        self.centre, self.gain = compute_center_and_gain(torch.cat(embeddings))
        self.train()

    def train(self, mode: bool = True) -> Self:
        """Set the training `mode`. The backbone stays in evaluation mode unless `tune` is `all`."""
        super().train(mode)
        self.encoder.train(mode and self.tune == "all")
        return self

    def _set_lr_factors(self) -> None:
        """Set `rate_factor` on each backbone parameter. The optimizer multiplies its learning rate by it."""
        for parameter in self.encoder.parameters():
            vars(parameter)["rate_factor"] = self.backbone_rate

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore `state`, and then each parameter's `rate_factor`, which copying and pickling drop."""
        super().__setstate__(state)
        self._set_lr_factors()

    def forward(self, inputs: Inputs) -> Tensor:
        embeddings = (self.encoder(inputs) - self.centre) * self.gain
        features = self.dropout(self.hidden(embeddings))
        outputs = self.head(features)

        if self.training and _is_distributed():
            # DDP fails on a parameter that receives no gradient, and most backbones have unused ones.
            weights = [weight for weight in self.encoder.parameters() if weight.requires_grad]
            weight_sum = sum(weight.sum() for weight in weights)
            outputs = outputs + 0 * weight_sum
        return outputs


def compute_center_and_gain(embeddings: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the affine map `(x - center) * gain` that normalizes a backbone's embeddings.

    Args:
        embeddings: The embeddings [N, E] of training inputs.

    Returns:
        Their mean [E], and the scalar gain after which their RMS norm is `EMBEDDING_NORM`.
    """
    center = embeddings.mean(0)
    squared_norms = (embeddings - center).square().sum(1)
    rms_norm = squared_norms.mean().sqrt()
    # This bounds the gain if all embeddings are almost equal.
    min_norm = MIN_RELATIVE_NORM * center.norm() + NORM_EPSILON
    return center, EMBEDDING_NORM / torch.maximum(rms_norm, min_norm)


def validate_backbone_spec(spec: Mapping[str, Any], config_key: str) -> str:
    """Validate `spec`, the configuration of a pretrained network under `config_key`, and return its `name`."""
    name = spec.get("name")
    if not isinstance(name, str) or not name:
        raise UserError(
            f"{config_key}=pretrained needs a model. Set {config_key}.name to a name on the Hugging Face hub, or to a "
            "directory.",
            code="missing_setting",
        )

    tune_mode = spec.get("tune", "all")
    if tune_mode not in TUNE_MODES:
        raise create_invalid_choice_error(f"{config_key}.tune", tune_mode, TUNE_MODES)

    for setting_name, (valid_types, minimum) in NUMERIC_SETTINGS.items():
        value = spec.get(setting_name)
        if value is None:
            continue
        is_valid = isinstance(value, valid_types) and value >= minimum
        if not is_valid:
            raise UserError(
                f"{config_key}.{setting_name}={value} is not valid; expected a number of at least {minimum}.",
                code="invalid_value",
            )
    return name


def _remove_dropout(encoder: nn.Module) -> None:
    for module_name, module in list(encoder.named_modules()):
        if isinstance(module, nn.Dropout):
            encoder.set_submodule(module_name, NoDropout())


def _freeze_lower_layers(encoder: nn.Module, trainable_fraction: float) -> None:
    """Freeze all but the last `trainable_fraction` of the parameters, which backbones register from input to output."""
    parameters = list(encoder.parameters())
    trainable_count = round(len(parameters) * trainable_fraction)
    frozen_count = len(parameters) - trainable_count
    for parameter in parameters[:frozen_count]:
        parameter.requires_grad_(False)


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
