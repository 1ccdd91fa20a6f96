"""End-to-end runs on texts and photos. Two real models are downloaded; most variations use tiny local ones."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from fake_gpu import FakeGpu
from helpers import merge_overrides, raises_user_error
from PIL import Image

import end2_lightning
from end2_lightning.artifacts.predictions import read_predictions
from end2_lightning.ingestion import image_ingestor
from end2_lightning.models.factory import load_initial_weights
from end2_lightning.optimizers import build_named_optimizer
from end2_lightning.pretrained import hub
from end2_lightning.pretrained.text_input import TextInputKind, TextSource
from end2_lightning.pretrained.text_reader import TextReader, create_text_batch, group_by_length
from end2_lightning.reporting.examples import make_example_plots
from end2_lightning.teachers.ensemble import train_ensembles

transformers = pytest.importorskip("transformers")
pytest.importorskip("timm")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_figures")]

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RESNET = "timm/resnet18.a1_in1k"
WORDS_BY_TOPIC = {
    "food": "pizza soup bread cheese pasta salad rice cake steak noodles butter sandwich",
    "animal": "dog cat horse tiger rabbit sheep wolf monkey mouse zebra goat fox",
    "city": "paris london tokyo berlin madrid rome chicago moscow vienna sydney boston dublin",
}
EDGE_CASE_TEXTS = ["", "NA", "你好，世界", "👍🏽", "a\0b", "<b>dog</b> " * 900]
TEXT_OVERRIDES = [
    "data=text",
    "data.path=texts.csv",
    "data.text=message",
    "data.target=topic",
    "auxiliary.synthetic_rows=16",
    "teacher.head_steps=60",
    "ensemble.size=2",
    "model.epochs=1",
    "control=false",
]
LOCAL_TEXT_OVERRIDES = [*TEXT_OVERRIDES, "net.name=small"]
REGRESSION_OVERRIDES = ["data.task=regression", "data.target=length"]
PHOTO_OVERRIDES = [
    "data=photos",
    "data.path=photos",
    "data.image_size=64",
    "net.image_size=32",
    "auxiliary.synthetic_rows=8",
    f"ensemble.backbones=[{RESNET}:all,small-vit]",
    "ensemble.size=2",
    "teacher.head_steps=30",
    "control=false",
    f"student_net.name={RESNET}",
    "student_net.tune=all",
    "ensemble.lr=0.01",
    "ensemble.epochs=16",
    "model.epochs=2",
    "augmentation.shift=4",
]


def build_bert_config(**options):
    return transformers.BertConfig(
        hidden_size=48,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=64,
        **options,
    )


def write_photos(directory):
    """Write 12 noisy JPEGs of different sizes for each of the classes red and green."""
    generator = np.random.default_rng(0)
    for channel, class_name in enumerate(("red", "green")):
        class_directory = directory / class_name
        class_directory.mkdir(parents=True)
        for index in range(12):
            pixels = generator.integers(0, 90, (70 + index, 80, 3), np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(class_directory / f"{index}.jpg")


def save_local_models(directory):
    """Save a tiny BERT to small/ and a tiny ViT to small-vit/."""
    torch.manual_seed(0)
    transformers.BertModel(build_bert_config()).save_pretrained(directory / "small")
    hub.load_tokenizer(MINILM).save_pretrained(directory / "small")

    vit_config = transformers.ViTConfig(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        image_size=32,
    )
    transformers.ViTModel(vit_config).save_pretrained(directory / "small-vit")
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    processor.save_pretrained(directory / "small-vit")


def run_successfully(workspace, *arguments):
    run = workspace.run_command(*merge_overrides(*arguments))
    assert run.exit_code == 0, run.stderr
    return run


def build_student_network(workspace, *overrides):
    plan = workspace.prepare_experiment(*merge_overrides(*overrides))
    return plan.students.spec.architecture.build_network()


@pytest.fixture(scope="module")
def text_table():
    records = []
    for topic, words in WORDS_BY_TOPIC.items():
        for word in words.split():
            records.append((word, topic))
            records.append((f"oh, {word}", topic))

    table = pd.DataFrame(records, columns=["message", "topic"])
    table["length"] = table["message"].str.len()
    return table


@pytest.fixture(scope="module")
def data_workspace(shared_workspace, text_table):
    """A workspace with texts.csv, photos/, and a tiny local model for each."""
    directory = shared_workspace.directory
    text_table.to_csv(directory / "texts.csv", index=False)
    write_photos(directory / "photos")
    save_local_models(directory)
    return shared_workspace


@pytest.fixture
def current_workspace(data_workspace, monkeypatch):
    """`data_workspace` as the working directory, against which a plan resolves the names of local models."""
    monkeypatch.chdir(data_workspace.directory)
    return data_workspace


@pytest.fixture(scope="module")
def minilm_run(data_workspace):
    overrides = [f"ensemble.backbones=[{MINILM}]", "model.epochs=4", "model.batch_size=16"]
    return run_successfully(data_workspace, *TEXT_OVERRIDES, *overrides)


@pytest.fixture(scope="module")
def local_text_run(data_workspace):
    return run_successfully(
        data_workspace, *LOCAL_TEXT_OVERRIDES, "control=true", "calibration.coverage=0.5"
    )


@pytest.fixture(scope="module")
def photo_run(data_workspace):
    # The tiny teacher is unsure of half of the photos. The labels move those off the decision boundary.
    return run_successfully(
        data_workspace, *PHOTO_OVERRIDES, "model.epochs=8", "model.label_weight=10"
    )


def test_create_text_batch_replaces_only_nul():
    batch = create_text_batch(EDGE_CASE_TEXTS[:5])
    assert batch["text"].tolist() == [*EDGE_CASE_TEXTS[:4], "a b"]


def test_group_by_length_isolates_long_text():
    lengths = np.array([5] * 20 + [128] + [6] * 20)

    groups = group_by_length(lengths)

    assert [len(group) for group in groups] == [1, 40]
    assert sorted(np.concatenate(groups)) == list(range(41))


def test_synthetic_texts_are_new_and_deterministic():
    source = TextSource(
        ["one two three four five", "six seven eight nine ten", "", "今日はいい天気ですね"]
    )
    input_kind = TextInputKind(TextReader())

    first = input_kind.synthesise(source, 60, torch.Generator().manual_seed(1), near_share=0)
    second = input_kind.synthesise(source, 60, torch.Generator().manual_seed(1), near_share=0)

    assert first.texts == second.texts
    assert len(set(first.texts) - set(source.texts)) > 30


def test_student_generalizes_to_unseen_words(minilm_run):
    predictor = end2_lightning.load(minilm_run.directory)
    predictions = predictor.predict(["lasagne", "giraffe", "amsterdam"])
    assert predictions["prediction"].tolist() == ["food", "animal", "city"]


def test_report_lists_most_uncertain_texts(minilm_run):
    report = (minilm_run.directory / "report.html").read_text("utf-8")
    assert "least confident rows" in report


def test_text_prediction_is_independent_of_input_type_and_batch(local_text_run, data_workspace):
    predictor = end2_lightning.load(local_text_run.directory)
    with pytest.warns(UserWarning, match="texts_cut.* 8 passages of 128 tokens.* of 1 text"):
        batch_predictions = predictor.predict(["dog", *EDGE_CASE_TEXTS])
    assert np.isfinite(batch_predictions[["confidence", "novelty"]]).all(axis=None)

    jsonl_path = data_workspace.directory / "one.jsonl"
    jsonl_path.write_text('{"id": 1, "Message": "dog"}\n')
    txt_path = data_workspace.directory / "one.txt"
    txt_path.write_text("dog\n")
    equivalent_inputs = [
        "dog",
        {"message": "dog"},
        pd.DataFrame({"id": [1], "message": ["dog"]}),
        np.array(["dog"]),
        jsonl_path,
        txt_path,
    ]
    expected = pytest.approx([batch_predictions["p_food"][0]], abs=1e-5)
    for inputs in equivalent_inputs:
        assert predictor.predict(inputs)["p_food"].tolist() == expected

    with raises_user_error("invalid_input_type", match="int in row 1"):
        predictor.predict(["dog", 3])


def test_bundle_loads_without_pretrained_files(minilm_run, photo_run, data_workspace, monkeypatch):
    photo_directory = data_workspace.directory / "photos"
    expected = end2_lightning.load(photo_run.directory).predict(photo_directory)
    monkeypatch.setattr(hub, "resolve_model_directory", None)

    text_predictions = end2_lightning.load(minilm_run.directory).predict("dog")
    photo_predictions = end2_lightning.load(photo_run.directory).predict(photo_directory)

    assert len(text_predictions) == 1
    pd.testing.assert_frame_equal(photo_predictions, expected)


def test_photo_ensemble_separates_classes(photo_run):
    assert photo_run.get_method_rows("ensemble")["error"].item() == 0


def test_text_run_trains_control(local_text_run):
    assert len(local_text_run.get_method_rows("control")) == 1


@pytest.mark.usefixtures("local_text_run")
def test_second_student_reuses_cached_heads(data_workspace):
    run = run_successfully(
        data_workspace, *LOCAL_TEXT_OVERRIDES, "model=mc_dropout", "ensemble.epochs=1"
    )
    assert run.trained_counts == (0, 1)


@pytest.mark.parametrize(
    ("data_overrides", "backbones"),
    [
        (LOCAL_TEXT_OVERRIDES, "[small:head,small:all]"),
        (PHOTO_OVERRIDES, f"[{RESNET}:all,small-vit]"),
    ],
    ids=["text", "photos"],
)
def test_gpu_run_matches_cpu_without_synchronizing(data_workspace, data_overrides, backbones):
    overrides = [
        *data_overrides,
        f"ensemble.backbones={backbones}",
        "ensemble.epochs=1",
        "model.epochs=1",
        "teacher.head_steps=2",
        "trainer.precision=32",
    ]

    with FakeGpu() as gpu:
        gpu_run = run_successfully(data_workspace, *overrides, "trainer=gpu")
    cpu_run = run_successfully(data_workspace, *overrides)

    assert gpu_run.trained_counts == (2, 1)
    assert gpu.step_count
    for location in gpu.step_synchronizations:
        assert location.startswith("transformers.masking_utils")
    expected_nll = pytest.approx(cpu_run.results["nll"].tolist(), rel=0.01)
    assert gpu_run.results["nll"].tolist() == expected_nll


def test_changed_local_weights_change_member_cache_key(current_workspace):
    def get_member_key():
        plan = current_workspace.prepare_experiment(*TEXT_OVERRIDES, "net.name=changing")
        return plan.ensemble.teachers[0].key.name

    model_directory = current_workspace.directory / "changing"
    shutil.copytree(current_workspace.directory / "small", model_directory)
    original_key = get_member_key()

    transformers.BertModel(build_bert_config()).save_pretrained(model_directory)

    assert get_member_key() != original_key


def test_fine_tuned_members_support_regression(data_workspace):
    overrides = [*LOCAL_TEXT_OVERRIDES, *REGRESSION_OVERRIDES, "net.tune=all", "ensemble.epochs=1"]
    run = run_successfully(data_workspace, *overrides)

    prediction = end2_lightning.load(run.directory).predict(["dog"]).iloc[0]

    assert prediction["lower"] < prediction["prediction"] < prediction["upper"]


@pytest.mark.parametrize("task_overrides", [[], REGRESSION_OVERRIDES])
def test_warm_start_approximates_head(current_workspace, task_overrides):
    overrides = merge_overrides(*LOCAL_TEXT_OVERRIDES, *task_overrides)
    plan = current_workspace.prepare_experiment(*overrides)
    train_ensembles([plan.ensemble])
    architecture = plan.students.spec.architecture
    inputs = plan.data.training_inputs[:]

    network = architecture.build_network().eval()
    warm_starts = plan.ensemble.get_warm_start_weights(architecture)
    load_initial_weights(network, warm_starts[1])
    student_outputs = network(architecture.input_kind(inputs)).detach()

    teacher = plan.ensemble.teachers[0]
    features = teacher._normalize_embeddings(teacher.embed_inputs(inputs))
    head_outputs = teacher._heads[1](features).detach()
    differences = student_outputs[:, : head_outputs.shape[1]] - head_outputs
    assert len(warm_starts) == 2
    assert differences.square().mean() < 0.1 * head_outputs.var(0).mean()


@pytest.mark.parametrize("override", ["student_net.tune=head", "student_net.max_tokens=16"])
def test_incompatible_student_has_no_warm_start(current_workspace, override):
    plan = current_workspace.prepare_experiment(*LOCAL_TEXT_OVERRIDES, override)
    assert not plan.ensemble.find_warm_start_teachers(plan.students.spec.architecture)


def test_backbone_rate_scales_only_backbone_learning_rate(current_workspace):
    network = build_student_network(
        current_workspace, *LOCAL_TEXT_OVERRIDES, "student_net.backbone_rate=0.25"
    )

    optimizer = build_named_optimizer(network.parameters(), "adamw", 1.0, 0.0, False)

    backbone_group, head_group = optimizer.param_groups
    assert backbone_group["lr"] == 0.25
    assert len(backbone_group["params"]) > 2
    assert head_group["lr"] == 1.0
    assert len(head_group["params"]) == 2


@pytest.mark.parametrize(
    ("tune_mode", "expected_stages"),
    [("head", set()), ("top", {3, 4}), ("all", {1, 2, 3, 4})],
)
def test_tune_mode_selects_trained_layers(current_workspace, tune_mode, expected_stages):
    network = build_student_network(
        current_workspace, *PHOTO_OVERRIDES, f"student_net.tune={tune_mode}"
    )
    network.train()
    # timm initializes each block's last scale to 0, which would block the gradients.
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    initial_state = {name: tensor.clone() for name, tensor in network.state_dict().items()}

    outputs = network(torch.randn(4, 3, 64, 64))
    outputs.square().sum().backward()
    build_named_optimizer(network.parameters(), "adamw", 0.1, 0.0, False).step()

    state = network.state_dict()
    changed_names = [name for name in state if not state[name].equal(initial_state[name])]
    for stage in (1, 2, 3, 4):
        is_trained = any(f".layer{stage}." in name for name in changed_names)
        assert is_trained == (stage in expected_stages)
    has_updated_statistics = any("running_mean" in name for name in changed_names)
    assert has_updated_statistics == (tune_mode == "all")


@pytest.mark.parametrize(
    ("run_fixture", "input_path", "row_count"),
    [("local_text_run", "texts.csv", 72), ("photo_run", "photos", 24)],
)
def test_evaluate_reads_texts_and_photos(
    request, data_workspace, run_fixture, input_path, row_count
):
    run = request.getfixturevalue(run_fixture)
    output_name = f"evaluation-{row_count}"

    run_successfully(
        data_workspace,
        "evaluate",
        f"run={run.directory}",
        f"input={input_path}",
        f"output={output_name}",
    )

    results = pd.read_csv(data_workspace.directory / output_name / "results.csv")
    assert results["rows"][0] == row_count


def test_exported_text_model_runs_standalone_and_without_torch(local_text_run, data_workspace):
    import onnxruntime
    from tokenizers import Tokenizer

    predictor = end2_lightning.load(local_text_run.directory)
    path = data_workspace.directory / "text.onnx"
    texts = ["dog", "oh, a pizza in rome"]
    predictor.export(path)

    tokenizer = Tokenizer.from_file(str(data_workspace.directory / "text.tokenizer.json"))
    encodings = tokenizer.encode_batch(texts)
    feed = {
        "input_ids": [encoding.ids for encoding in encodings],
        "attention_mask": [encoding.attention_mask for encoding in encodings],
    }
    (confidences,) = onnxruntime.InferenceSession(path).run(["confidence"], feed)
    expected = predictor.predict(texts)["confidence"].to_numpy()
    assert confidences == pytest.approx(expected, abs=1e-4)

    script_lines = [
        "import sys, end2_lightning",
        f"predictions = end2_lightning.load({str(path)!r}).predict({texts})",
        "assert 'torch' not in sys.modules",
        "print(predictions['confidence'].tolist())",
    ]
    command = [sys.executable, "-c", "\n".join(script_lines)]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(process.stdout) == pytest.approx(confidences, abs=1e-4)


def test_int8_photo_model_agrees_with_float_model(photo_run, data_workspace, tmp_path):
    predictor = end2_lightning.load(photo_run.directory)
    photo_directory = data_workspace.directory / "photos"
    path = data_workspace.directory / "photo.onnx"
    expected = predictor.predict(photo_directory)

    # With 19 training photos, the OOD threshold lies among their scores, where any rounding flips `is_ood`. So the
    # export is verified on the six photos that are furthest from it, and its predictions are compared on all.
    margins = (expected["novelty"] - predictor.model.metadata.ood_threshold).abs()
    file_names = expected["file"][margins.nlargest(6).index].tolist()
    # Quantization needs at least 20 inputs, so each photo is copied four times.
    for index, file_name in enumerate(4 * file_names):
        shutil.copy(photo_directory / file_name, tmp_path / f"{index}.jpg")

    report = predictor.export(path, quantize="int8", input=tmp_path)

    assert report.agreement == 1
    float_size, int8_size = report.byte_counts
    assert int8_size < float_size / 3
    actual = end2_lightning.load(path).predict(photo_directory)
    assert (actual["prediction"] == expected["prediction"]).mean() > 0.9


def test_example_plots_draw_photos(photo_run):
    predictions = read_predictions(photo_run.directory)
    plots = make_example_plots(predictions, has_labels=True, task_name="classification")
    assert [len(plot.draw().axes) for plot in plots] == [5, 5]


def test_photo_source_equals_photo_tensor(data_workspace, monkeypatch):
    overrides = [
        "data=images",
        "data.path=photos",
        "data.ood=photos/red",
        "auxiliary.synthetic_rows=8",
    ]
    memory_dataset = data_workspace.prepare_experiment(*overrides).data.dataset
    monkeypatch.setattr(image_ingestor, "MAX_TENSOR_VALUES", 0)

    source_data = data_workspace.prepare_experiment(*overrides).data

    source_dataset = source_data.dataset
    assert not isinstance(source_dataset.train.inputs, torch.Tensor)
    assert not isinstance(source_dataset.ood, torch.Tensor)
    assert torch.equal(source_dataset.train.inputs[:], memory_dataset.train.inputs)
    assert torch.equal(source_dataset.ood[:], memory_dataset.ood)
    assert source_data.auxiliary_inputs[:].shape == (8, 32, 32, 3)


def build_food_classifier(class_names):
    """Return a text classifier with those `class_names` that always predicts food."""
    config = build_bert_config(id2label=dict(enumerate(class_names)))
    classifier = transformers.BertForSequenceClassification(config)
    classifier.classifier.bias.data[class_names.index("food")] = 9
    return classifier


def test_distill_aligns_class_order_of_text_classifiers(data_workspace, text_table):
    tokenizer = hub.load_tokenizer(MINILM)
    first_classifier = build_food_classifier(["food", "animal", "city"])
    second_classifier = build_food_classifier(["city", "food", "animal"])
    model_directory = data_workspace.directory / "tuned"
    second_classifier.save_pretrained(model_directory)
    tokenizer.save_pretrained(model_directory)

    texts = text_table["message"]
    members = [(first_classifier, tokenizer), model_directory]
    overrides = [
        f"student_net.name={data_workspace.directory / 'small'}",
        "model.epochs=1",
        "auxiliary.synthetic_rows=16",
    ]
    output_directory = data_workspace.directory / "distilled"
    student = end2_lightning.distill(members, texts, overrides=overrides, output=output_directory)

    assert list(student.predict("dog").filter(like="p_")) == ["p_animal", "p_city", "p_food"]
    ensemble_probabilities = np.load(output_directory / "predictions.npz")["ensemble_test_mean"]
    assert (ensemble_probabilities[:, 2] > 0.99).all()
    run_record = json.loads((output_directory / "run.json").read_text())
    assert run_record["deployment"]["serving"]["ensemble"]["bytes"] > 0

    # A classifier without its tokenizer is rejected.
    with raises_user_error("missing_tokenizer", match=r"members\[0\]"):
        end2_lightning.distill([first_classifier, second_classifier], texts, overrides=overrides)


@pytest.mark.parametrize(
    ("overrides", "expected_code", "expected_text"),
    [
        ([*LOCAL_TEXT_OVERRIDES, "student_net=mlp"], "modality_mismatch", "student_net=pretrained"),
        ([*TEXT_OVERRIDES, "net.name=no such model"], "model_not_found", "no such model"),
        (
            [*TEXT_OVERRIDES, "net.name=photos"],
            "unsupported_pretrained_model",
            "config.json or model.safetensors",
        ),
        ([*TEXT_OVERRIDES, "net.name=small-vit"], "missing_tokenizer", "small-vit"),
        (
            [*PHOTO_OVERRIDES, "ensemble.backbones=[small]"],
            "unsupported_pretrained_model",
            "no image processor",
        ),
        ([*LOCAL_TEXT_OVERRIDES, "net.tune=heads"], "invalid_choice", "net.tune=head?"),
        (
            [*LOCAL_TEXT_OVERRIDES, "ensemble.adversarial=true"],
            "unsupported_setting",
            "ensemble.adversarial",
        ),
        ([*LOCAL_TEXT_OVERRIDES, "data.text=null"], None, "data.text"),
    ],
)
def test_invalid_configuration_raises_user_error(
    data_workspace, overrides, expected_code, expected_text
):
    run = data_workspace.run_command(*merge_overrides(*overrides))
    assert expected_text in run.assert_user_error(expected_code)


def test_missing_dependency_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with raises_user_error("missing_dependency", match=r"end2-lightning\[pretrained\]"):
        hub.resolve_model_directory(RESNET)


def test_offline_download_reports_unreachable_hub(tmp_path):
    script = f"from end2_lightning.pretrained import hub; hub.resolve_model_directory({RESNET!r})"
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}

    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=environment
    )

    assert "hub cannot be reached" in process.stderr
