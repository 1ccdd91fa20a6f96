"""`student_net=small`, synthetic texts, and distillation from a zero-shot teacher."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import raises_user_error, read_report_table
from small_text_model import TEXT_OVERRIDES, TEXT_TABLE, WORDS_BY_TOPIC, save_texts_and_model
from torch.nn import functional

from end2_lightning import distill, load
from end2_lightning.pretrained import token_vectors
from end2_lightning.pretrained.synthetic_texts import synthesize_texts
from end2_lightning.pretrained.text_reader import create_text_batch

STUDENT_OVERRIDES = [
    "student_net=small",
    "student_net.name=small",
    "student_net.dimensions=16",
    "student_net.width=128",
]


class ZeroShotClassificationPipeline:
    """Imitates the transformers pipeline of this name, and scores a topic by whether the text has one of its words."""

    def __call__(self, text, candidate_labels, **_):
        scores = [0.9 if contains_topic(text, topic) else 0.1 for topic in candidate_labels]
        return {"labels": candidate_labels, "scores": scores}


def contains_topic(text, topic):
    topic_words = set(WORDS_BY_TOPIC[topic].split())
    return not topic_words.isdisjoint(text.split())


def compute_mixed_topic_fraction(near_share):
    """Return the fraction of synthetic texts with words of all topics, from training texts with one topic each."""
    training_texts = []
    for topic_words in WORDS_BY_TOPIC.values():
        words = topic_words.split()
        for start in range(len(words) - 2):
            training_texts.append(" ".join(words[start : start + 3]))

    is_mixed = []
    for text in synthesize_texts(training_texts, 300, 0, near_share):
        is_mixed.append(all(contains_topic(text, topic) for topic in WORDS_BY_TOPIC))
    return np.mean(is_mixed)


def compute_cosine_similarities(vectors):
    normalized = functional.normalize(vectors, dim=1)
    return normalized @ normalized.T


def compute_accuracy(predictions):
    return (predictions["prediction"] == TEXT_TABLE["topic"]).mean()


def test_synthesize_texts_from_related_texts_keeps_one_topic():
    assert compute_mixed_topic_fraction(near_share=1.0) == 0
    assert compute_mixed_topic_fraction(near_share=0.0) > 0.2


@pytest.mark.parametrize(
    ("network_name", "max_encoding_cost", "uses_outputs"),
    [
        ("words", math.inf, False),
        ("words_and_characters", math.inf, True),
        ("words_and_characters", 0, False),
    ],
)
def test_network_preserves_cosine_similarity_and_is_batch_independent(
    workspace, monkeypatch, network_name, max_encoding_cost, uses_outputs
):
    monkeypatch.setattr(token_vectors, "MAX_ENCODING_COST", max_encoding_cost)
    transformers = pytest.importorskip("transformers")
    save_texts_and_model(workspace.directory)
    model_directory = workspace.directory / "small"
    plan = workspace.prepare_experiment(
        *TEXT_OVERRIDES,
        *STUDENT_OVERRIDES,
        f"student_net._target_={network_name}",
        f"student_net.name={model_directory}",
        f"net.name={model_directory}",
    )
    architecture = plan.students.spec.architecture

    def encode_texts(texts):
        return architecture.input_kind(create_text_batch(texts))

    network = architecture.build_network().eval()
    network.prepare(encode_texts(TEXT_TABLE["message"]))

    pretrained_model = transformers.AutoModel.from_pretrained(model_directory)
    embeddings = pretrained_model.embeddings.word_embeddings.weight
    if uses_outputs:
        token_ids = torch.arange(len(embeddings))[:, None]
        embeddings = pretrained_model(token_ids).last_hidden_state[:, 0]
    expected_similarities = compute_cosine_similarities(embeddings - embeddings.mean(0))
    actual_similarities = compute_cosine_similarities(network.vectors.float())
    assert network.vectors.dtype == torch.int8
    assert torch.allclose(actual_similarities, expected_similarities, atol=0.03)

    texts = ["the dog", "", "oh the " * 400 + "soup"]
    batch_outputs = network(encode_texts(texts))
    single_outputs = [network(encode_texts([text])) for text in texts]
    assert torch.allclose(batch_outputs, torch.cat(single_outputs), atol=1e-4)


def test_small_student_trains_in_sweep_and_exports_to_int8(workspace, monkeypatch):
    save_texts_and_model(workspace.directory)
    monkeypatch.chdir(workspace.directory)
    texts = TEXT_TABLE["message"]

    run = workspace.run_command(
        "-m",
        *TEXT_OVERRIDES,
        *STUDENT_OVERRIDES,
        "student_net.width=64,128",
        "model.epochs=30",
        "model.lr=0.01",
        "control=true",
    )
    assert run.exit_code == 0, run.stderr
    serving_table = read_report_table(run, "serving")
    assert len(serving_table) == 3
    assert list(serving_table)[1:3] == ["Error %", "Weights"]

    predictor = load(run.directory / "1")
    predictions = predictor.predict(texts)
    assert compute_accuracy(predictions) > 0.8
    assert (predictions["knowledge_uncertainty"] > 0).all()

    # This student's layers are below the default size limit.
    monkeypatch.setattr("end2_lightning.serving.quantization.MIN_WEIGHT_ONLY_WEIGHTS", 2048)
    report = predictor.export("small.onnx", quantize="int8", input=texts)
    assert report.method == "weights"
    int8_predictions = load("small.onnx").predict(texts)
    pd.testing.assert_series_equal(int8_predictions["p_food"], predictions["p_food"], atol=0.02)


def test_zero_shot_teacher_requires_only_class_names(workspace, monkeypatch, without_figures):
    save_texts_and_model(workspace.directory)
    monkeypatch.chdir(workspace.directory)
    overrides = [
        *STUDENT_OVERRIDES,
        "net.name=small",
        "auxiliary=none",
        "model.steps=60",
        "model.lr=0.02",
    ]
    members = [ZeroShotClassificationPipeline()]
    texts = TEXT_TABLE["message"].tolist()

    student = distill(members, texts, classes=list(WORDS_BY_TOPIC), overrides=overrides)

    assert compute_accuracy(student.predict(texts)) > 0.8
    with raises_user_error("missing_class_names", match="zero-shot.*classes"):
        distill(members, texts, overrides=overrides)


def test_small_photo_student_ignores_member_backbone(workspace):
    overrides = ["data=photos", "data.path=x", "net.name=timm/resnet50.a1_in1k"]

    small_config = workspace.compose_config(*overrides, "student_net=small")
    default_config = workspace.compose_config(*overrides)

    assert "mobilenet" in small_config.get_student_network_spec()["name"]
    assert "resnet50" in default_config.get_student_network_spec()["name"]


@pytest.mark.parametrize(
    ("overrides", "expected_steps"),
    [
        ([], 30),
        (["net.name=timm/resnet50.a1_in1k"], 400),
        (["net.name=facebook/dinov2-small", "student_net.name=timm/resnet18.a1_in1k"], 400),
        (["student_net.name=timm/resnet18.a1_in1k", "model.steps=7"], 7),
    ],
)
def test_custom_photo_backbone_increases_default_steps(workspace, overrides, expected_steps):
    config = workspace.compose_config("data=photos", "data.path=x", *overrides)
    assert config.model.steps == expected_steps
