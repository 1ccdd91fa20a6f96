"""`end2 evaluate` recognizes the training rows by their content."""

import json
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from helpers import TINY_FOLDS, make_loans_table

from end2_lightning import load
from end2_lightning.deployment.overlap import has_training_rows, matches_row_digests, summarize_rows
from end2_lightning.experiment import reevaluation

pytestmark = pytest.mark.usefixtures("short_detector_training")


def make_table(row_count, seed):
    """Return loans with a column of many categories, whose training features differ from those of new rows."""
    branches = np.random.default_rng(seed).integers(40, size=row_count)
    return make_loans_table(row_count, seed).assign(branch=[f"b{index}" for index in branches])


TRAINING_TABLE = make_table(600, seed=0)
NEW_TABLE = make_table(300, seed=1)


@pytest.fixture(scope="module")
def run_directory(shared_workspace, without_figures):
    TRAINING_TABLE.to_csv(shared_workspace.directory / "train.csv", index=False)
    overrides = [
        "data=table",
        "data.path=train.csv",
        "data.target=repaid",
        "data.split=random",
        "data.validation_size=0.1",
    ]
    run = shared_workspace.run_command(
        *overrides, *TINY_FOLDS, "teacher=networks", "net=mlp", "net.width=8", "auxiliary=none"
    )
    assert run.exit_code == 0, run.stderr
    return run.directory


def is_reported_in_sample(model_path, table, input_path, output_directory):
    """Write `table` to `input_path`, evaluate it, and return whether the verdict has the finding `in_sample`."""
    table.to_csv(input_path, index=False)
    with mock.patch.object(reevaluation, "write_evaluation_report"):
        _, verdict = reevaluation.evaluate_saved_model(
            load(model_path),
            model_path,
            parse_overrides={},
            input_path=input_path,
            ood_path=None,
            target=None,
            output_directory=output_directory,
        )
    return "in_sample" in [finding.code for finding in verdict.findings]


@pytest.mark.parametrize(
    ("subdirectory", "table"),
    [
        ("model", TRAINING_TABLE.sample(frac=1, random_state=0).iloc[:, ::-1]),
        ("", TRAINING_TABLE[:40]),
        ("", pd.concat([TRAINING_TABLE[:100], NEW_TABLE])),
    ],
    ids=["shuffled copy and bare bundle", "subset", "mixed with new rows"],
)
def test_training_rows_are_in_sample_under_any_path(run_directory, tmp_path, subdirectory, table):
    assert is_reported_in_sample(
        run_directory / subdirectory, table, tmp_path / "copy.csv", tmp_path / "evaluation"
    )


def test_new_rows_at_training_path_are_not_in_sample(run_directory, tmp_path):
    assert not is_reported_in_sample(
        run_directory, NEW_TABLE, run_directory.parent / "train.csv", tmp_path / "evaluation"
    )


def test_bundle_holds_no_digest_of_fewer_than_ten_rows(run_directory):
    metadata = json.loads((run_directory / "model" / "bundle.json").read_text("utf-8"))
    digests = metadata["reference"]["row_digests"]["digests"]
    assert 0 < len(digests) <= len(TRAINING_TABLE) // 10


@pytest.mark.parametrize("pattern_count", [20, 300, 3000, 30_000])
def test_rows_that_repeat_by_chance_are_not_in_sample(pattern_count):
    generator = np.random.default_rng(0)
    patterns = generator.integers(2**63, size=pattern_count, dtype=np.uint64)
    for _ in range(20):
        training_hashes, new_hashes = generator.choice(patterns, (2, 1000))
        assert not has_training_rows(new_hashes, training_hashes)
        assert not matches_row_digests(new_hashes, summarize_rows(training_hashes))

    matches_hashes = has_training_rows(training_hashes, training_hashes)
    assert matches_hashes or matches_row_digests(training_hashes, summarize_rows(training_hashes))
