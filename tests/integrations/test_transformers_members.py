"""Classifiers and zero-shot pipelines of `transformers` as the members of a user's ensemble."""

import numpy as np
import pytest
from helpers import raises_user_error
from small_models import MODEL_SIZES, build_bert_config, build_tokenizer, transformers

from end2_lightning.data.member_adapters import UserEnsembleAdapter
from end2_lightning.integrations.transformers_models import adapt_transformers_members
from end2_lightning.tasks.classification import ClassificationTask

#: An ordinary text, an empty one, and one that exceeds the models' maximum length.
TEXTS = ["the card was lost", "", "good " * 600]


def build_ensemble(members, labels=()):
    adapted_members = adapt_transformers_members(members, set(labels))
    return UserEnsembleAdapter(adapted_members, TEXTS, None, ClassificationTask(), "logits")


def build_classifier(class_names, predicted_index=None, **config_options):
    """Return a tiny BERT with the space-separated `class_names`, biased to `predicted_index`, and its tokenizer."""
    id2label = dict(enumerate(class_names.split()))
    config = build_bert_config(id2label=id2label, **config_options)
    model = transformers.BertForSequenceClassification(config)
    if predicted_index is not None:
        model.classifier.bias.data[predicted_index] = 9
    return model, build_tokenizer()


def build_zero_shot_pipeline():
    model, tokenizer = build_classifier(
        "contradiction entailment", label2id={"entailment": 1}, initializer_range=1.0
    )
    return transformers.pipeline("zero-shot-classification", model.eval(), tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("first_names", "second_names", "labels", "expected_class"),
    [
        ("NEGATIVE POSITIVE", "POSITIVE NEGATIVE", ["negative", "positive"], "positive"),
        ("NEGATIVE POSITIVE", "positive negative", [], "POSITIVE"),
        ("0 1", "1 0", [0, 1], 1),
        ("AA Aa aa", "aa AA Aa", ["AA", "Aa", "aa"], "aa"),
    ],
)
def test_classifier_outputs_are_aligned_by_name(first_names, second_names, labels, expected_class):
    members = [
        build_classifier(first_names, predicted_index=-1),
        build_classifier(second_names, predicted_index=0),
    ]
    ensemble = build_ensemble(members, labels)

    probabilities = ensemble.compute_outputs(TEXTS)

    class_index = ensemble.classes.index(expected_class)
    assert (probabilities[..., class_index] > 0.99).all()


@pytest.mark.parametrize(
    ("member_class_names", "labels", "code", "pattern"),
    [
        (["bad good", "good bad"], [0, 1], "class_mismatch", r"members\[1\] has \['good', 'bad'\]"),
        (["bad good", "poor fine"], [], "class_mismatch", r"members\[1\] has \['poor', 'fine'\]"),
        (["bad good", "bad good"], ["no", "yes"], "class_mismatch", r"y has \['no', 'yes'\]"),
        (
            ["bad good", "LABEL_0 LABEL_1"],
            ["bad", "good"],
            "class_mismatch",
            r"^members\[1\].*id2label",
        ),
        (
            ["contradiction neutral entailment"],
            [],
            "unsupported_member",
            r"members\[0\].*zero-shot-classification",
        ),
    ],
)
def test_incompatible_class_names_raise(member_class_names, labels, code, pattern):
    members = [build_classifier(class_names) for class_names in member_class_names]

    with raises_user_error(code, pattern):
        build_ensemble(members, labels)


def test_multilabel_model_raises():
    member = build_classifier("rude spam", problem_type="multi_label_classification")

    with raises_user_error("unsupported_member", r"members\[0\].*several labels"):
        build_ensemble([member])


def test_sigmoid_pipeline_raises():
    model, tokenizer = build_classifier("rude spam")
    pipeline = transformers.pipeline(
        "text-classification", model, tokenizer=tokenizer, function_to_apply="sigmoid"
    )

    with raises_user_error("unsupported_member", r"members\[0\].*several labels"):
        build_ensemble([pipeline])


def test_zero_shot_member_matches_pipeline_scores():
    pipeline = build_zero_shot_pipeline()
    result = pipeline(TEXTS[0], ["lost", "late"])
    expected = dict(zip(result["labels"], result["scores"], strict=True))
    ensemble = build_ensemble([pipeline], labels=["lost", "late"])

    probabilities = ensemble.compute_outputs(TEXTS[:2])[0, 0]

    actual = dict(zip(ensemble.classes, probabilities, strict=True))
    assert actual == pytest.approx(expected)


def test_zero_shot_member_raises_on_numeric_labels():
    pipeline = build_zero_shot_pipeline()

    with raises_user_error("missing_class_names", r"members\[0\]"):
        build_ensemble([pipeline], labels=[0, 1])


def test_outputs_are_batch_independent_without_pad_token_or_max_length():
    gpt2_config = transformers.GPT2Config(
        vocab_size=100, n_positions=16, n_embd=8, n_layer=1, n_head=2
    )
    roberta_config = transformers.RobertaConfig(
        **MODEL_SIZES, vocab_size=100, max_position_embeddings=18
    )
    members = [
        (
            transformers.GPT2ForSequenceClassification(gpt2_config),
            build_tokenizer(has_pad_token=False),
        ),
        (transformers.RobertaForSequenceClassification(roberta_config), build_tokenizer()),
    ]
    ensemble = build_ensemble(members)

    batch_outputs = ensemble.compute_outputs(TEXTS)
    single_outputs = ensemble.compute_outputs(TEXTS[:1])

    np.testing.assert_allclose(batch_outputs[:1], single_outputs, atol=1e-6)
