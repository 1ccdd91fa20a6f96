"""Tiny seeded runs reproduce the snapshots in tests/fixtures/recorded/. Only the public interface is used.

With END2_RECORD=DIRECTORY, each case also writes its snapshot there, at full precision, and its full results.csv.
"""

import json
import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import RECORDED_TABLE_TRAINING, ROOT, merge_overrides
from PIL import Image
from pytorch_lightning import Trainer
from torch import nn
from torch.utils.data import TensorDataset

from end2_lightning import EnD2Module, IndividualModule, TransferDataModule, distill, load

pytestmark = pytest.mark.usefixtures("without_figures")

SNAPSHOT_DIRECTORY = ROOT / "tests" / "fixtures" / "recorded"
SNAPSHOT_COLUMNS = [
    "method",
    "split",
    "member",
    "repeat",
    "diverged",
    "auxiliary_size",
    "rows",
    "error",
    "nll",
    "brier",
    "rmse",
    "crps",
    "coverage",
    "val_nll",
    "mean_kl",
    "knowledge_mae",
    "knowledge_spearman",
    "ood_auroc_knowledge",
    "ood_auroc_novelty",
    "ood_caught",
    "false_alarms",
]
# Rounding differs between CPUs. That can change a metric that counts or ranks rows by one row, so such
# metrics have a larger tolerance.
DEFAULT_TOLERANCE = 3e-3
TOLERANCE_BY_COLUMN = {
    "novelty": 3e-2,
    "ood_threshold": 3e-2,
    "error": 3e-2,
    "coverage": 3e-2,
    "ood_caught": 3e-2,
    "false_alarms": 3e-2,
    "knowledge_spearman": 1e-2,
    "ood_auroc_knowledge": 1e-2,
    "ood_auroc_novelty": 1e-2,
}
NUMBER_PATTERN = re.compile(r"\d+(?:\.\d+)?")
HEADLINE_PATTERN = re.compile(r"^(?:Ship|Do not ship|Undecided)\b.*?\.(?=\s|$)", re.MULTILINE)

COMMON_OVERRIDES = [
    "trainer.precision=32",
    "ensemble.size=2",
    "control=false",
    "evaluation.map_points=2",
]
# SiLU is smooth. At ReLU's nondifferentiable point, a rounding difference can change the course of training.
SMALL_NETWORK = ["net.width=16", "net.depth=1", "net.activation=silu"]
TABLE_OVERRIDES = [
    *RECORDED_TABLE_TRAINING,
    "data=table",
    "data.path=shops.csv",
    "data.validation_size=150",
    "data.test_size=200",
    *SMALL_NETWORK,
    "net.bins=8",
    "net.embedding=4",
    "auxiliary.synthetic_rows=600",
    "teacher=networks",
    "data.keep_rare_categories=true",
    "data.split=random",
]
TEXT_OVERRIDES = [
    "data=text",
    "data.path=texts.csv",
    "data.text=message",
    "net.name=bert",
    "auxiliary.synthetic_rows=60",
    "teacher.head_steps=60",
    "data.validation_size=60",
    "data.test_size=120",
    "student_net.tune=all",
    "model.warm_start=false",
]
IMAGE_OVERRIDES = [
    "net=mlp",
    *SMALL_NETWORK,
    "auxiliary=synthetic",
    "auxiliary.synthetic_rows=40",
    "augmentation.shift=1",
    "augmentation.views=2",
    "ensemble.batch_size=32",
    "model.batch_size=32",
]
DISTILL_OVERRIDES = [
    *RECORDED_TABLE_TRAINING,
    "trainer.precision=32",
    "auxiliary.synthetic_rows=400",
    "student_net.width=16",
    "student_net.depth=1",
    "student_net.activation=silu",
    "model.steps=100",
    "model.min_epochs=1",
]

WORDS_BY_TOPIC = {
    "animal": "dog cat horse tiger rabbit sheep wolf monkey mouse zebra goat fox",
    "city": "paris london tokyo berlin madrid rome chicago moscow vienna sydney boston dublin",
    "food": "pizza soup bread cheese pasta salad rice cake steak noodles butter sandwich",
}
FILLER_WORDS = "a the my your this that old new big small good bad nice odd"
OOD_WORDS = "zero one two three four five"
TRANSFORMER_SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
NEW_MESSAGES = [
    "my dog cat wolf",
    "old rome paris tokyo",
    "good soup rice cake bread",
    "zero one two",
    "",
    "你好",
]
NEW_POINTS = np.array([[0.0, 0.0, 0.0], [1.0, -0.5, 0.3], [-1.0, 0.8, -0.7], [30.0, 0.0, 0.0]])


def serialize_columns(table):
    """Return `table` as a list of [name, values] pairs, which preserves the column order in JSON."""
    columns = []
    for name in table:
        values = [None if pd.isna(cell) else cell for cell in table[name].tolist()]
        columns.append([name, values])
    return columns


def build_model_snapshot(bundle_directory, inputs):
    """Return the fitted thresholds of the bundle, and its predictions for `inputs`."""
    metadata = json.loads((bundle_directory / "bundle.json").read_text("utf-8"))
    return {
        "bundle": [[name, [metadata[name]]] for name in ("ood_threshold", "temperature")],
        "predictions": serialize_columns(load(bundle_directory).predict(inputs)),
    }


def read_results(directory):
    return pd.read_csv(directory / "results.csv").drop(columns="train_seconds")


def build_results_snapshot(results, stdout):
    """Return the nonempty `SNAPSHOT_COLUMNS` of `results`, and the verdict's headline in `stdout`."""
    table = results.filter(SNAPSHOT_COLUMNS).dropna(axis=1, how="all")
    return {"results": serialize_columns(table), "verdict": HEADLINE_PATTERN.search(stdout)[0]}


def record_snapshot(case, snapshot, results):
    """Write `snapshot`, and `results` unless that is None, if END2_RECORD is set."""
    if not os.environ.get("END2_RECORD"):
        return
    directory = Path(os.environ["END2_RECORD"])
    directory.mkdir(parents=True, exist_ok=True)
    (directory / f"{case}.json").write_text(json.dumps(snapshot, indent=1) + "\n")
    if results is not None:
        results.to_csv(directory / f"{case}.results.csv", index=False)


def assert_columns_match(section, actual_columns, expected_columns):
    assert [name for name, _ in actual_columns] == [name for name, _ in expected_columns]
    for (name, actual), (_, expected) in zip(actual_columns, expected_columns, strict=True):
        tolerance = TOLERANCE_BY_COLUMN.get(name, DEFAULT_TOLERANCE)
        approximate_values = []
        for value in expected:
            if isinstance(value, float):
                approximate_values.append(pytest.approx(value, rel=tolerance, abs=tolerance))
            else:
                approximate_values.append(value)
        assert actual == approximate_values, f"{section}: {name} is {actual}; expected {expected}"


def assert_matches_snapshot(case, actual, results=None):
    """Compare the snapshot `actual` with the stored one of `case`. `results` is only recorded."""
    record_snapshot(case, actual, results)
    expected = json.loads((SNAPSHOT_DIRECTORY / f"{case}.json").read_text("utf-8"))
    assert list(actual) == list(expected)
    for section in expected:
        if section == "verdict":  # its numbers are rounded values from the results
            assert NUMBER_PATTERN.sub("#", actual[section]) == NUMBER_PATTERN.sub(
                "#", expected[section]
            )
        else:
            assert_columns_match(section, actual[section], expected[section])


def assert_run_matches_snapshot(case, run_directory, stdout, inputs):
    results = read_results(run_directory)
    snapshot = build_model_snapshot(run_directory / "model", inputs)
    snapshot |= build_results_snapshot(results, stdout)
    assert_matches_snapshot(case, snapshot, results)


def make_step_overrides(member_steps, student_steps):
    return [
        "ensemble.epochs=null",
        f"ensemble.steps={member_steps}",
        "ensemble.min_epochs=1",
        "model.epochs=null",
        f"model.steps={student_steps}",
        "model.min_epochs=1",
    ]


def train_model(workspace, *overrides):
    run = workspace.run_command(*merge_overrides(*COMMON_OVERRIDES, *overrides))
    assert run.exit_code == 0, run.stderr
    return run


def make_shops(row_count, seed):
    """Return a table with missing values, dates, and a column of 230 categories that each occur several times."""
    generator = np.random.default_rng(seed)
    row_indices = np.arange(row_count)
    incomes = generator.normal(4000, 900, row_count).round(2)
    cities = generator.choice(["Bern", "Genève", "Zürich"], row_count)
    branches = generator.permutation(row_count) % 230
    days = generator.integers(0, 900, row_count)
    scores = (incomes - 4400) / 900
    scores += 1.5 * (cities == "Bern")
    scores += 0.6 * (branches % 2 - 0.5)
    scores += (days - 450) / 900
    scores += generator.normal(0, 0.4, row_count)
    columns = {
        "income": np.where(row_indices % 10 == 3, np.nan, incomes),
        "rooms": generator.integers(1, 6, row_count),
        "city": np.where(row_indices % 17 == 2, None, cities),
        "branch": [f"branch {number}" for number in branches],
        "opened": (np.datetime64("2021-01-01") + days).astype(str),
        "repaid": np.where(scores > 0, "yes", "no"),
        "profit": (20 + 5 * scores).round(2),
    }
    return pd.DataFrame(columns)


def make_new_shops():
    """Return four in-distribution rows, and then an outlier, an unseen category and an unexpected missing value."""
    table = make_shops(7, seed=1).astype({"rooms": float})
    table.loc[4, "income"] = 90_000
    table.loc[5, "city"] = "Atlantis"
    table.loc[6, "rooms"] = np.nan
    return table


def make_bar_images(image_count, size, seed):
    """Return RGB images and their labels. Class k is brighter in channel k, in a horizontal bar at position k."""
    generator = np.random.default_rng(seed)
    labels = np.arange(image_count) % 3
    images = generator.integers(0, 140, (image_count, size, size, 3), dtype=np.uint8)
    for image, label in zip(images, labels, strict=True):
        bar_rows = slice(label * size // 4, (label + 2) * size // 4)
        image[bar_rows, :, label] += generator.integers(50, 110, dtype=np.uint8)
    return images, labels


def make_new_images(size):
    """Return one image of each class, and a checkerboard as an OOD image."""
    images, _ = make_bar_images(3, size, seed=1)
    _, row_indices, column_indices, _ = np.indices((1, size, size, 3))
    is_white = (row_indices + column_indices) // 2 % 2
    return np.concatenate([images, np.uint8(255 * is_white)])


def write_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_image_directories(directory, size, image_count):
    """Write a directory for each class into `pictures/`, and return the directory of images to predict."""
    class_names = ("red", "green", "blue")
    images, labels = make_bar_images(image_count, size, seed=0)
    for index, image in enumerate(images):
        write_image(directory / "pictures" / class_names[labels[index]] / f"{index:03}.png", image)
    for index, image in enumerate(make_new_images(size)):
        write_image(directory / "new" / f"{index}.png", image)
    return directory / "new"


def make_regression_data(row_count, seed):
    """Return features [N, 3], and targets [N] that are a noisy quadratic function of the first two."""
    generator = np.random.default_rng(seed)
    x = generator.uniform(-2, 2, (row_count, 3)).round(3)
    noise = generator.normal(0, 0.5, row_count)
    y = 10 + 2 * x[:, 0] - x[:, 1] ** 2 + noise
    return x, y.round(3)


def save_with_seeded_weights(model, directory):
    """Save `model` with weights that do not depend on the initialization of a transformers version."""
    generator = np.random.default_rng(0)
    for name, parameter in sorted(model.named_parameters()):
        if parameter.ndim == 1:
            parameter.data.fill_(float(name.endswith("weight")))
            continue
        fan_in = parameter[0].numel()
        deviation = 1.0 if "word_embeddings" in name else 0.5 / fan_in**0.5
        parameter.data.copy_(torch.tensor(generator.normal(0, deviation, parameter.shape)))
    model.save_pretrained(directory)


def write_bert(directory):
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    word_groups = ["[PAD] [UNK] [CLS] [SEP]", *WORDS_BY_TOPIC.values(), FILLER_WORDS, OOD_WORDS]
    tokens = " ".join(word_groups).split()
    config = transformers.BertConfig(
        **TRANSFORMER_SIZES, vocab_size=len(tokens), max_position_embeddings=16
    )
    save_with_seeded_weights(transformers.BertModel(config), directory)

    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    wrapper = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="[PAD]", unk_token="[UNK]"
    )
    wrapper.save_pretrained(directory)


def write_vit(directory):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("timm")
    config = transformers.ViTConfig(**TRANSFORMER_SIZES, image_size=16, patch_size=4)
    save_with_seeded_weights(transformers.ViTModel(config), directory)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(directory)


def make_messages(row_count):
    """Return texts of one filler word and two to five topic words, with their `topic` and a `price`."""
    generator = np.random.default_rng(0)
    topic_indices = np.arange(row_count) % 3
    topics = np.array(list(WORDS_BY_TOPIC))[topic_indices]
    texts = []
    for index, topic in enumerate(topics):
        filler_word = generator.choice(FILLER_WORDS.split())
        topic_words = generator.choice(WORDS_BY_TOPIC[topic].split(), 2 + index % 4)
        texts.append(" ".join([filler_word, *topic_words]))
    prices = 10 + 4 * topic_indices + generator.normal(0, 1, row_count)
    return pd.DataFrame({"message": texts, "topic": topics, "price": prices.round(2)})


def test_spiral_run_matches_snapshot(workspace):
    data_overrides = [
        "data.train_size=300",
        "data.validation_size=90",
        "data.test_size=150",
        "data.error_limit=null",
    ]
    model_overrides = [
        "ensemble.size=3",
        "ensemble.epochs=40",
        "model.epochs=30",
        "net.width=16",
        "net.depth=2",
    ]
    points = [[0.0, 0.0], [100.0, -50.0], [-60.0, 120.0], [800.0, 0.0], [-3000.0, 3000.0]]
    run = train_model(workspace, *data_overrides, *model_overrides)
    assert_run_matches_snapshot("spiral", run.directory, run.stdout, points)


@pytest.fixture(scope="module")
def table_run(shared_workspace, without_figures):
    make_shops(1000, seed=0).to_csv(shared_workspace.directory / "shops.csv", index=False)
    overrides = [
        "data.target=repaid",
        "data.drop=[profit]",
        "control=true",
        "calibration.temperature=true",
        "calibration.coverage=0.9",
        "ensemble.size=5",
        "ensemble.sparsity=0",  # like ReLU, the sparsity penalty is not smooth
    ]
    return train_model(
        shared_workspace, *TABLE_OVERRIDES, *overrides, *make_step_overrides(100, 250)
    )


def test_table_classification_run_matches_snapshot(table_run):
    assert_run_matches_snapshot(
        "table_classification", table_run.directory, table_run.stdout, make_new_shops()
    )


def test_evaluate_matches_snapshot(table_run, shared_workspace):
    make_shops(300, seed=2).to_csv(shared_workspace.directory / "later.csv", index=False)
    ood_table = make_shops(40, seed=3).assign(rooms=40)
    ood_table.to_csv(shared_workspace.directory / "palaces.csv", index=False)
    arguments = [
        f"run={table_run.directory}",
        "input=later.csv",
        "ood=palaces.csv",
        "output=evaluation",
    ]

    evaluation = shared_workspace.run_command("evaluate", *arguments)

    assert evaluation.exit_code == 0, evaluation.stderr
    results = read_results(shared_workspace.directory / "evaluation")
    assert_matches_snapshot("evaluate", build_results_snapshot(results, evaluation.stdout), results)


def test_mixed_teacher_regression_run_matches_snapshot(workspace):
    pytest.importorskip("lightgbm")
    make_shops(1000, seed=0).to_csv(workspace.directory / "shops.csv", index=False)
    overrides = [
        "data.task=regression",
        "data.target=profit",
        "data.drop=[repaid]",
        "calibration.coverage=0.8",
        "teacher=mixed",
        "ensemble.size=4",
        "teacher.max_trees=30",
        "teacher.leaves=4",
        "teacher.learning_rate=0.2",
    ]
    run = train_model(workspace, *TABLE_OVERRIDES, *overrides, *make_step_overrides(60, 200))
    assert_run_matches_snapshot("table_regression", run.directory, run.stdout, make_new_shops())


def test_multilabel_run_matches_snapshot(workspace):
    table = make_shops(1000, seed=0)
    repayment_tags = table["repaid"].map({"yes": "repaid", "no": "overdue"})
    size_tags = np.where(table["rooms"] > 3, "|large", "")
    tagged_table = table.assign(tags=repayment_tags + size_tags)
    tagged_table.to_csv(workspace.directory / "shops.csv", index=False)
    overrides = [
        "data.task=multilabel",
        "data.target=tags",
        "data.drop=[repaid,profit,branch]",
        "ensemble.sparsity=0",
    ]
    run = train_model(workspace, *TABLE_OVERRIDES, *overrides, *make_step_overrides(60, 100))
    assert_run_matches_snapshot("table_multilabel", run.directory, run.stdout, make_new_shops())


def test_multi_target_regression_run_matches_snapshot(workspace):
    make_shops(1000, seed=0).to_csv(workspace.directory / "shops.csv", index=False)
    overrides = [
        "data.task=regression",
        "data.target=[profit,rooms]",
        "data.drop=[repaid,branch]",
        "ensemble.sparsity=0",
        "calibration.coverage=0.8",
    ]
    run = train_model(workspace, *TABLE_OVERRIDES, *overrides, *make_step_overrides(60, 100))
    assert_run_matches_snapshot(
        "table_multi_regression", run.directory, run.stdout, make_new_shops()
    )


def test_grayscale_array_run_matches_snapshot(workspace):
    x_train, y_train = make_bar_images(180, 8, seed=0)
    x_test, y_test = make_bar_images(120, 8, seed=2)
    path = workspace.directory / "bars.npz"
    np.savez(path, x_train=x_train.max(-1), y_train=y_train, x_test=x_test.max(-1), y_test=y_test)
    data_overrides = ["data=arrays", "data.path=bars.npz", "data.validation_size=60"]
    run = train_model(workspace, *data_overrides, *IMAGE_OVERRIDES, *make_step_overrides(24, 24))
    assert_run_matches_snapshot(
        "image_arrays", run.directory, run.stdout, make_new_images(8).max(-1)
    )


def test_image_directory_run_matches_snapshot(workspace):
    """A convnet's training depends on the CPU, so tests/cache/test_stage_versions.py pins only its first steps."""
    input_directory = write_image_directories(workspace.directory, size=12, image_count=180)
    overrides = [
        "data=images",
        "data.path=pictures",
        "data.image_size=8",
        "data.validation_size=45",
        "data.test_size=45",
        *IMAGE_OVERRIDES,
        "augmentation.flip=true",
    ]
    run = train_model(workspace, *overrides, *make_step_overrides(30, 30))
    assert_run_matches_snapshot("image_folders", run.directory, run.stdout, input_directory)


@pytest.mark.parametrize(
    ("case", "overrides"),
    [
        ("text_classification", ["data.target=topic", "control=true"]),
        (
            "text_regression",
            [
                "data.target=price",
                "data.task=regression",
                "ensemble.backbones=[bert:head,bert:all]",
            ],
        ),
    ],
    ids=["classification", "regression"],
)
def test_text_run_matches_snapshot(workspace, case, overrides):
    write_bert(workspace.directory / "bert")
    make_messages(360).to_csv(workspace.directory / "texts.csv", index=False)
    run = train_model(workspace, *TEXT_OVERRIDES, *overrides, *make_step_overrides(40, 40))
    assert_run_matches_snapshot(case, run.directory, run.stdout, NEW_MESSAGES)


def test_frozen_and_fine_tuned_backbone_run_matches_snapshot(workspace):
    write_vit(workspace.directory / "vit")
    input_directory = write_image_directories(workspace.directory, size=24, image_count=180)
    overrides = [
        "data=photos",
        "data.path=pictures",
        "data.image_size=20",
        "data.validation_size=45",
        "data.test_size=45",
        "ensemble.backbones=[vit:all,vit:head]",
        "student_net.name=vit",
        "net.image_size=16",
        "student_net.tune=all",
        "ensemble.lr=0.01",
        "model.lr=0.005",
        "teacher.head_steps=40",
        "auxiliary.synthetic_rows=24",
        "augmentation.shift=2",
        "augmentation.views=2",
    ]
    run = train_model(workspace, *overrides, *make_step_overrides(30, 30))
    assert_run_matches_snapshot("photos", run.directory, run.stdout, input_directory)


def test_uci_run_with_two_splits_matches_snapshot(workspace):
    directory = workspace.directory / "data" / "uci"
    directory.mkdir(parents=True)
    x, y = make_regression_data(360, seed=0)
    column_names = ["a", "b", "c"]
    pd.DataFrame(x, columns=column_names).assign(y=y).to_csv(directory / "curve.csv", index=False)
    test_rows_by_split = np.arange(360).reshape(-1, 3).T
    np.savetxt(directory / "curve.test-rows.txt", test_rows_by_split, fmt="%d")
    overrides = [
        "data=uci",
        "data.name=curve",
        "data.splits=2",
        "data.validation_size=60",
        "auxiliary.synthetic_rows=300",
        *SMALL_NETWORK,
        "ensemble.size=4",
    ]
    run = train_model(workspace, *overrides, *make_step_overrides(100, 200))
    assert_run_matches_snapshot(
        "uci", run.directory, run.stdout, pd.DataFrame(NEW_POINTS, columns=column_names)
    )


def test_distill_forest_on_data_frame_matches_snapshot(tmp_path, capsys):
    pytest.importorskip("sklearn")
    from sklearn.compose import make_column_transformer
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    table = make_shops(700, seed=0).dropna().reset_index(drop=True)
    feature_names = ["income", "rooms", "city"]
    x = table[feature_names]
    y = table["repaid"]
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["city"]), remainder="passthrough"
    )
    forest = make_pipeline(encoder, RandomForestClassifier(5, max_depth=3, random_state=0))
    forest.fit(x[:400], y[:400])

    student = distill(
        forest,
        x[:400],
        y[:400],
        x_test=x[400:],
        y_test=y[400:],
        overrides=DISTILL_OVERRIDES,
        output=tmp_path,
    )

    inputs = make_new_shops()[feature_names]
    assert_run_matches_snapshot("distill_forest", tmp_path, capsys.readouterr().out, inputs)
    pd.testing.assert_frame_equal(student.predict(inputs), load(tmp_path).predict(inputs))


def test_distill_regressors_on_arrays_matches_snapshot(tmp_path, capsys):
    linear_model = pytest.importorskip("sklearn.linear_model")
    x, y = make_regression_data(300, seed=0)
    x_test, y_test = make_regression_data(150, seed=1)
    members = []
    for start in range(3):
        members.append(linear_model.LinearRegression().fit(x[start::12], y[start::12]))

    student = distill(
        members,
        x,
        y,
        x_test=x_test,
        y_test=y_test,
        x_ood=6 * x_test[:40],
        task="regression",
        overrides=DISTILL_OVERRIDES,
        output=tmp_path,
    )

    assert_run_matches_snapshot("distill_regression", tmp_path, capsys.readouterr().out, NEW_POINTS)
    pd.testing.assert_frame_equal(student.predict(NEW_POINTS), load(tmp_path).predict(NEW_POINTS))


def make_classification_dataset(row_count, seed):
    x, y = make_regression_data(row_count, seed)
    labels = np.digitize(y, [7.5, 10])
    return TensorDataset(torch.tensor(x).float(), torch.tensor(labels))


def fit_module(module_class, output_count, datamodule):
    network = nn.Sequential(nn.Linear(3, 12), nn.Tanh(), nn.Linear(12, output_count))
    module = module_class(network, classes=["low", "middle", "high"], lr=0.05)
    Trainer(max_epochs=8, accelerator="cpu", precision=32, barebones=True).fit(module, datamodule)
    return module


def test_saved_lightning_module_matches_snapshot(tmp_path):
    train = make_classification_dataset(200, seed=0)
    validation = make_classification_dataset(80, seed=1)
    auxiliary_inputs, _ = make_regression_data(100, seed=2)
    auxiliary = TensorDataset(torch.tensor(3 * auxiliary_inputs).float())

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        members = []
        for seed in (0, 1):
            member_datamodule = TransferDataModule(train, batch_size=50, seed=seed)
            members.append(fit_module(IndividualModule, 3, member_datamodule))
        datamodule = TransferDataModule(
            train, teacher=members, auxiliary=auxiliary, val=validation, batch_size=50
        )
        fit_module(EnD2Module, 4, datamodule).save(tmp_path / "bundle", datamodule)

    assert_matches_snapshot("module_save", build_model_snapshot(tmp_path / "bundle", NEW_POINTS))
