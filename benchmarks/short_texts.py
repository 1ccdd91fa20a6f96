"""The small text student on a few hundred short messages: its error beside a character SVM's, and its CPU time."""

import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.context import BenchmarkContext, BenchmarkResult
from benchmarks.end_to_end import REPOSITORY_ROOT, clone_revision, measure_run
from benchmarks.pretrained import build_text_overrides
from end2_lightning.artifacts.predictions import read_predictions

BANKING_TEXT_COUNT = 500
CLINC_CLASS_COUNT = 30
CLINC_TEXTS_PER_CLASS = 10
TYPO_PROBABILITY = 0.25
MIN_MISSPELLED_LENGTH = 4
KEYBOARD_ROWS = ("qwertyuiop", "asdfghjkl", "zxcvbnm")


def benchmark_short_texts(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Run `student_net=small` with one thread and an empty cache, here and in any `context.baseline_commit`."""
    baseline_checkout = context.scratch_directory / "baseline"
    if context.baseline_commit is not None:
        clone_revision(context.baseline_commit, baseline_checkout)

    cases = {
        "curekart": _get_curekart_directory,
        "banking": _write_banking_sample,
        "clinc150": _write_misspelled_clinc_sample,
    }
    for name, prepare_dataset in context.select_cases(cases).items():
        directory = prepare_dataset(context)
        overrides = [*build_text_overrides(directory), "student_net=small", "threads=1"]
        ood_path = directory / "ood.csv"
        if ood_path.exists():
            overrides.append(f"data.ood='{ood_path}'")
        overrides += context.user_overrides

        run_name = f"{name}-current"
        run = measure_run(context, REPOSITORY_ROOT, run_name, overrides)
        svm_error = _compute_svm_error(context.scratch_directory / run_name)
        yield BenchmarkResult(
            workload=f"The small student, {name}",
            baseline="the verdict's character SVM",
            comparison=f"{100 * (svm_error - run.error):.2f} points more accurate",
            measurements=f"error {run.error:.2%} and {svm_error:.2%}; {run.cpu_seconds:.0f} CPU-s",
        )
        if context.baseline_commit is None:
            continue

        baseline = measure_run(context, baseline_checkout, f"{name}-baseline", overrides)
        yield BenchmarkResult(
            workload=f"The small student, {name}",
            baseline=context.baseline_commit,
            comparison=f"{run.cpu_seconds / baseline.cpu_seconds:.2f} of the CPU time",
            measurements=f"baseline error {baseline.error:.2%}; {baseline.cpu_seconds:.0f} CPU-s",
        )


def _compute_svm_error(run_directory: Path) -> float:
    predictions = read_predictions(run_directory)
    svm_classes = predictions.by_model["svm"]["test"].mean.argmax(1).numpy()
    return float(np.mean(svm_classes != predictions.test_labels))


def _get_curekart_directory(context: BenchmarkContext) -> Path:
    return context.data_directory / "text/curekart"


def _write_banking_sample(context: BenchmarkContext) -> Path:
    """Write a sample of banking's training texts with all its test and OOD texts, and return the directory."""
    source_directory = context.data_directory / "text/banking"
    directory = context.scratch_directory / "banking"
    directory.mkdir()
    train = pd.read_csv(source_directory / "train.csv")
    train.sample(BANKING_TEXT_COUNT, random_state=0).to_csv(directory / "train.csv", index=False)
    for file_name in ("test.csv", "ood.csv"):
        (directory / file_name).write_bytes((source_directory / file_name).read_bytes())
    return directory


def _write_misspelled_clinc_sample(context: BenchmarkContext) -> Path:
    """Write misspelled training and test texts of some classes of CLINC150, and return the directory."""
    source_directory = context.data_directory / "text/clinc150"
    directory = context.scratch_directory / "clinc150"
    directory.mkdir()
    rng = random.Random(0)
    train = pd.read_csv(source_directory / "train.csv")
    test = pd.read_csv(source_directory / "test.csv")
    classes = rng.sample(sorted(train["intent"].unique()), CLINC_CLASS_COUNT)
    train = train.groupby("intent").sample(CLINC_TEXTS_PER_CLASS, random_state=0)

    for file_name, table in {"train.csv": train, "test.csv": test}.items():
        rows = table[table["intent"].isin(classes)]
        texts = [_misspell_text(text, rng) for text in rows["text"]]
        rows.assign(text=texts).to_csv(directory / file_name, index=False)
    return directory


def _misspell_text(text: str, rng: random.Random) -> str:
    words = []
    for word in text.split():
        if len(word) >= MIN_MISSPELLED_LENGTH and rng.random() < TYPO_PROBABILITY:
            words.append(_misspell_word(word, rng))
        else:
            words.append(word)
    return " ".join(words)


def _misspell_word(word: str, rng: random.Random) -> str:
    """Drop the vowels of `word`, double a letter, or hit an adjacent key. `augmentation.typos` makes other edits."""
    index = rng.randrange(1, len(word))
    letter = word[index]
    consonants = [character for character in word[1:] if character not in "aeiou"]
    candidates = [word[0] + "".join(consonants), word[:index] + letter + word[index:]]
    for row in KEYBOARD_ROWS:
        if letter in row:
            adjacent_key = row[abs(row.index(letter) - 1)]
            candidates.append(word[:index] + adjacent_key + word[index + 1 :])
    return rng.choice(candidates)
