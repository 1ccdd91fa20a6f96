"""Students of pretrained ensembles, on real texts and photos.

`<data>/text/NAME` contains train.csv, test.csv and ood.csv. `<data>/photos/NAME` contains the directories train, test
and ood.
"""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import LinearSVC

from benchmarks.context import BenchmarkContext, BenchmarkResult
from end2_lightning import load
from end2_lightning.artifacts.run_directory import RunDirectory
from end2_lightning.experiment.input_decoding import decode_inputs
from end2_lightning.experiment.plan import ExperimentPlan
from end2_lightning.ingestion.modalities import read_inputs
from end2_lightning.pretrained.teacher import FrozenBackboneTeacher
from end2_lightning.teachers.ensemble import train_ensembles
from end2_lightning.utils.named_inputs import Inputs

TEXT_DATASETS = ("clinc150", "banking", "curekart")
PHOTO_DATASETS = ("vegetables", "grocery")
BATCH_SIZES = {"text": 256, "photo": 32}
EXPORT_CHECK_ROW_COUNT = 200
#: The fraction of rows, with the lowest confidence, that the student defers to the teacher.
DEFERRED_FRACTION = 0.05

FEW_SHOT_TEXT_CLASS_COUNT = 30
FEW_SHOT_TEXTS_PER_CLASS = 10
FEW_SHOT_PHOTO_CLASS_COUNT = 25
FEW_SHOT_PHOTOS_PER_CLASS = {"train": 12, "test": 20}
SEMI_SUPERVISED_CLASS_COUNT = 60
SEMI_SUPERVISED_LABELS_PER_CLASS = 5

#: Texts or images, as a user passes them to `predict`.
RawInputs = list[str] | np.ndarray


@dataclass(frozen=True)
class EmbeddedDataset:
    """The embeddings of a frozen backbone, and their labels.

    Attributes:
        train_embeddings: The embeddings [N, E] of the training and validation rows.
        train_labels: Their labels, [N] or [N, K].
        test_embeddings: The embeddings [T, E] of the test rows.
        test_labels: Their labels, [T] or [T, K].
    """

    train_embeddings: np.ndarray
    train_labels: np.ndarray
    test_embeddings: np.ndarray
    test_labels: np.ndarray


def benchmark_small_texts(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Compare the small text student with its teacher and with a linear SVM."""
    for name in filter(context.is_selected, TEXT_DATASETS):
        directory = context.data_directory / "text" / name
        overrides = build_text_overrides(directory)
        overrides.append(f"data.ood='{directory / 'ood.csv'}'")
        validation_path = directory / "val.csv"
        if validation_path.exists():
            overrides.append(f"data.validation='{validation_path}'")
        yield from _measure_small_student(context, name, "text", overrides)
        yield _measure_svm_baseline(directory)


def benchmark_small_photos(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Compare the small photo student with its teacher."""
    for name in filter(context.is_selected, PHOTO_DATASETS):
        directory = context.data_directory / "photos" / name
        overrides = build_photo_overrides(directory)
        overrides.append(f"data.ood='{directory / 'ood'}'")
        yield from _measure_small_student(context, name, "photo", overrides)


def benchmark_unlabeled_texts(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Train on five labeled texts per class, with the remaining texts as unlabeled auxiliary data."""
    train, test = _sample_text_classes(context, SEMI_SUPERVISED_CLASS_COUNT)
    labeled_rows = train.groupby("intent").sample(SEMI_SUPERVISED_LABELS_PER_CLASS, random_state=0)
    directory = _write_text_dataset(context, labeled_rows, test)
    unlabeled_rows = train.drop(labeled_rows.index)
    unlabeled_path = directory / "unlabeled.csv"
    unlabeled_rows[["text"]].to_csv(unlabeled_path, index=False)
    overrides = [
        *build_text_overrides(directory),
        "auxiliary=file",
        f"auxiliary.path='{unlabeled_path}'",
    ]
    yield _compare_with_linear_probe(context, "texts, with unlabeled texts", overrides)


def benchmark_few_shot_texts(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Train on ten texts per class, from a subset of the classes of CLINC150."""
    train, test = _sample_text_classes(context, FEW_SHOT_TEXT_CLASS_COUNT)
    train_sample = train.groupby("intent").sample(FEW_SHOT_TEXTS_PER_CLASS, random_state=0)
    directory = _write_text_dataset(context, train_sample, test)
    yield _compare_with_linear_probe(context, "texts", build_text_overrides(directory))


def benchmark_few_shot_photos(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Train on twelve photos per class, from a subset of the classes of the grocery dataset."""
    source_directory = context.data_directory / "photos/grocery"
    subset_directory = context.scratch_directory / "subset"
    generator = np.random.default_rng(0)
    all_class_names = sorted(path.name for path in (source_directory / "train").iterdir())
    class_names = generator.choice(all_class_names, FEW_SHOT_PHOTO_CLASS_COUNT, replace=False)
    for class_name in class_names:
        for split_name, photo_count in FEW_SHOT_PHOTOS_PER_CLASS.items():
            class_directory = source_directory / split_name / class_name
            output_directory = subset_directory / split_name / class_name
            output_directory.mkdir(parents=True)
            photo_paths = generator.permutation(sorted(class_directory.iterdir()))
            for path in photo_paths[:photo_count]:
                shutil.copyfile(path, output_directory / path.name)
    yield _compare_with_linear_probe(context, "photos", build_photo_overrides(subset_directory))


def build_text_overrides(directory: Path) -> list[str]:
    """Return the config overrides for the text dataset in `directory`."""
    return [
        "data=text",
        f"data.path='{directory / 'train.csv'}'",
        f"data.test='{directory / 'test.csv'}'",
        "data.text=text",
        "data.target=intent",
    ]


def build_photo_overrides(directory: Path) -> list[str]:
    """Return the config overrides for the photo dataset in `directory`."""
    return [
        "data=photos",
        f"data.path='{directory / 'train'}'",
        f"data.test='{directory / 'test'}'",
    ]


def compute_frozen_embeddings(context: BenchmarkContext, overrides: list[str]) -> EmbeddedDataset:
    """Embed the dataset that `overrides` select with the student's backbone, using the cache of `context`."""
    config = context.prepare_plan(*overrides).config
    backbone_name = config.get_student_network_spec()["name"]
    plan = context.prepare_plan(
        *overrides, f"ensemble.backbones=['{backbone_name}:head']", use_cache=True
    )
    teacher = plan.ensemble.teachers[0]
    assert isinstance(teacher, FrozenBackboneTeacher)

    train_embeddings = teacher.embed_source(plan.data.training_inputs)
    validation_embeddings = teacher.embed_source(plan.data.evaluation_inputs["val"])
    test_embeddings = teacher.embed_source(plan.data.evaluation_inputs["test"])
    dataset = plan.data.dataset
    return EmbeddedDataset(
        train_embeddings=torch.cat([train_embeddings, validation_embeddings]).numpy(),
        train_labels=torch.cat([dataset.train.labels, dataset.validation.labels]).numpy(),
        test_embeddings=test_embeddings.numpy(),
        test_labels=dataset.test.labels.numpy(),
    )


def _measure_svm_baseline(directory: Path) -> BenchmarkResult:
    """Report the test error of a linear SVM on the text dataset in `directory`."""
    train = pd.read_csv(directory / "train.csv", keep_default_na=False)
    test = pd.read_csv(directory / "test.csv", keep_default_na=False)
    word_vectorizer = TfidfVectorizer(ngram_range=(1, 2))
    character_vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5))
    model = make_pipeline(make_union(word_vectorizer, character_vectorizer), LinearSVC())
    model.fit(train["text"], train["intent"])
    accuracy = model.score(test["text"], test["intent"])
    return BenchmarkResult(
        workload=directory.name,
        baseline="a linear SVM on word and character TF-IDF",
        measurements=f"error {1 - accuracy:.2%}",
    )


def _measure_small_student(
    context: BenchmarkContext, name: str, modality: str, overrides: list[str]
) -> Iterator[BenchmarkResult]:
    """Compare the small student and its int8 ONNX file with the teacher, on raw test inputs.

    Args:
        context: The benchmark's options.
        name: The name of the dataset.
        modality: `text` or `photo`.
        overrides: The config overrides that select the dataset.
    """
    run = context.run_experiment(name, *overrides, "student_net=small")
    plan = context.prepare_plan(*overrides, use_cache=True)
    train_ensembles([plan.ensemble])
    yield _summarize_run(name, run)

    # The export only validates the file on these rows. A small validation set could fail that check by chance.
    check_inputs = _decode_inputs(
        plan, modality, plan.data.training_inputs.sample[:EXPORT_CHECK_ROW_COUNT]
    )
    onnx_path = context.scratch_directory / f"{name}.onnx"
    student = load(run.path)
    student.export(onnx_path, quantize="int8", input=check_inputs)
    quantized_student = load(onnx_path)

    test_inputs = _decode_inputs(plan, modality, plan.data.evaluation_inputs["test"][:])
    predictions = student.predict(test_inputs)
    quantized_predictions = quantized_student.predict(test_inputs)
    labels = plan.data.dataset.test.labels.numpy()
    class_names = np.array(plan.data.dataset.classes)
    is_wrong = quantized_predictions["prediction"].to_numpy() != class_names[labels]
    is_unchanged = predictions["prediction"] == quantized_predictions["prediction"]
    file_megabytes = onnx_path.stat().st_size / 1e6
    yield BenchmarkResult(
        workload=f"{name}, int8",
        baseline="the bundle",
        comparison=f"{is_unchanged.mean():.2%} agreement",
        measurements=f"error {is_wrong.mean():.2%}, {file_megabytes:.1f} MB",
    )
    yield _measure_deferral(run, labels, quantized_predictions["confidence"], is_wrong)

    request_counts = {1: 20, BATCH_SIZES[modality]: 2}
    for batch_size, request_count in request_counts.items():
        start_indices = np.linspace(0, len(test_inputs) - batch_size, request_count, dtype=int)
        requests = [test_inputs[start : start + batch_size] for start in start_indices]
        teacher_seconds = _measure_mean_latency(
            context, partial(_predict_with_teacher, plan), requests
        )
        student_seconds = _measure_mean_latency(context, quantized_student.predict, requests)
        yield BenchmarkResult(
            workload=f"{name}, int8, batch size {batch_size}",
            baseline="the teacher in torch",
            comparison=f"{teacher_seconds / student_seconds:.0f}× as fast",
            measurements=f"{1000 * student_seconds:.2f} and {1000 * teacher_seconds:.1f} ms",
        )


def _summarize_run(name: str, run: RunDirectory) -> BenchmarkResult:
    """Report the test error of each method in `run`, which was trained on the dataset `name`."""
    errors = run.results.groupby("method")["error"].mean()
    novelty_auroc = run.results["ood_auroc_novelty"].max()
    return BenchmarkResult(
        workload=name,
        baseline="the teacher and the control",
        comparison=f"novelty AUROC {novelty_auroc:.3f}",
        measurements=", ".join(f"{method} {error:.2%}" for method, error in errors.items()),
    )


def _measure_deferral(
    run: RunDirectory, labels: np.ndarray, confidences: pd.Series, is_student_wrong: np.ndarray
) -> BenchmarkResult:
    """Report the test error if the teacher predicts the rows on which the student is least confident.

    Args:
        run: Contains the teacher's test predictions.
        labels: The class indices [N] of the test rows.
        confidences: The student's confidences [N].
        is_student_wrong: The mask [N] of the student's errors.
    """
    is_deferred = confidences < confidences.quantile(DEFERRED_FRACTION)
    teacher_probabilities = np.load(run.path / "predictions.npz")["ensemble_test_mean"]
    is_teacher_wrong = teacher_probabilities.argmax(axis=1) != labels
    is_wrong = np.where(is_deferred, is_teacher_wrong, is_student_wrong)
    return BenchmarkResult(
        workload=f"{run.path.name}, {DEFERRED_FRACTION:.0%} deferred",
        baseline="the teacher",
        measurements=f"error {is_wrong.mean():.2%} and {is_teacher_wrong.mean():.2%}",
    )


def _decode_inputs(plan: ExperimentPlan, modality: str, inputs: Inputs) -> RawInputs:
    """Convert the tensors `inputs` of `plan` back to texts or images, depending on `modality`."""
    if modality == "text":
        return decode_inputs(plan.data.input_kind, inputs)
    return inputs.numpy()


def _predict_with_teacher(plan: ExperimentPlan, raw_inputs: RawInputs) -> object:
    inputs = read_inputs(plan.data.input_kind, raw_inputs)[:]
    member_outputs = plan.ensemble.compute_outputs(inputs)
    return plan.data.task.predict_ensemble(member_outputs)


def _measure_mean_latency(
    context: BenchmarkContext, predict: Callable[[RawInputs], object], requests: list[RawInputs]
) -> float:
    """Return the mean over `requests` of the fastest of three calls of `predict`, in seconds."""
    latencies = []
    for request in requests:
        (seconds,) = context.measure_min_seconds(3, partial(predict, request))
        latencies.append(seconds)
    return float(np.mean(latencies))


def _sample_text_classes(
    context: BenchmarkContext, class_count: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the training and the test rows of `class_count` random classes of CLINC150."""
    directory = context.data_directory / "text/clinc150"
    train = pd.read_csv(directory / "train.csv")
    test = pd.read_csv(directory / "test.csv")
    generator = np.random.default_rng(0)
    classes = generator.choice(train["intent"].unique(), class_count, replace=False)
    train_subset = train[train["intent"].isin(classes)]
    test_subset = test[test["intent"].isin(classes)]
    return train_subset, test_subset


def _write_text_dataset(context: BenchmarkContext, train: pd.DataFrame, test: pd.DataFrame) -> Path:
    """Write `train` and `test` to a new directory in `context.scratch_directory`, and return it."""
    directory = context.scratch_directory / "subset"
    directory.mkdir()
    train.to_csv(directory / "train.csv", index=False)
    test.to_csv(directory / "test.csv", index=False)
    return directory


def _compare_with_linear_probe(
    context: BenchmarkContext, description: str, overrides: list[str]
) -> BenchmarkResult:
    """Compare the student of `overrides` with logistic regression on frozen embeddings. `description` names the data.

    The baseline also trains on the validation rows, and selects its regularization by cross-validation.
    """
    run = context.run_experiment("few-shot", *overrides, "control=false")
    student_metrics = run.results.iloc[-1]

    dataset = compute_frozen_embeddings(context, overrides)
    probe = LogisticRegressionCV(Cs=np.logspace(-2, 4, 7), scoring="neg_log_loss", max_iter=1000)
    probe.fit(dataset.train_embeddings, dataset.train_labels)
    probabilities = probe.predict_proba(dataset.test_embeddings)
    probe_error = np.mean(probabilities.argmax(axis=1) != dataset.test_labels)
    probe_nll = log_loss(dataset.test_labels, probabilities, labels=probe.classes_)
    return BenchmarkResult(
        workload=f"The student of {len(dataset.train_labels)} {description}",
        baseline="logistic regression on frozen embeddings",
        comparison=f"error {student_metrics['error']:.2%} and {probe_error:.2%}",
        measurements=f"NLL {student_metrics['nll']:.3f} and {probe_nll:.3f}",
    )
