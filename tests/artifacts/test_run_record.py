"""The stored keys of the result records, and the errors for damaged result files."""

import json

import numpy as np
import pytest
from helpers import ROOT

from end2_lightning.artifacts.drift_reference import CategoryBins, DriftReference, NumericBins
from end2_lightning.artifacts.evaluation_record import EvaluationRecord
from end2_lightning.artifacts.predictions import read_predictions, write_predictions
from end2_lightning.artifacts.run_directory import RunDirectory
from end2_lightning.artifacts.run_record import RunRecord
from end2_lightning.utils.errors import UserError

FIXTURES = ROOT / "tests" / "fixtures"
RELEASED_RUNS = sorted(path.parent for path in FIXTURES.rglob("run.json"))
TABLE_RUN = FIXTURES / "v2" / "runs" / "table"

# These objects have every key that a release writes. Never rename a key.
FINDING = {
    "code": "drift",
    "severity": "care",
    "sentence": "It drifts.",
    "next_step": "Retrain.",
    "reason": "drift",
}
RULE = {
    "max_error": 0.1,
    "confidence": 0.95,
    "tolerance": [1, 2.5],
    "score": "confidence",
    "threshold": -0.5,
}
TEST_METRICS = {"accepted_share": 0.8, "accepted_error": 0.05, "least_error": 0}
STUDENT = {
    "id": "c",
    "family": "end2",
    "parameters": 87,
    "inference_seconds": 0.1,
    "saved_repeat": 0,
}
RUN = {
    "format": 1,
    "settings": {"seed": 0},
    "findings": [FINDING],
    "notices": [],
    "warnings": ["It drifts. Retrain."],
    "rows": {"train": 100, "auxiliary": 36, "test": 30, "val": 20, "val_ood": 4, "ood": 9},
    "auxiliary_set": "synthetic",
    "held_out": {
        "rows": "later rows",
        "group": "patient",
        "other_groups": ["clinic"],
        "time": "date",
        "folds": 3,
        "fold_members": 2,
        "random_split": 0.1,
        "drift_ratio": 2.5,
    },
    "rival": "1 tree member",
    "baseline": {"probabilities": [0.5, 0.5], "mean": 1.5, "variance": 2.5},
    "task": {"costs": [1.0, 5.0], "positive": 0, "scalings": [[0.0, 1.0, 0.0]]},
    "teacher": {
        "id": "a",
        "member_key": "b",
        "description": "2 networks",
        "parameters": None,
        "labelling_seconds": 0,
        "inference_seconds": 0.2,
    },
    "student": STUDENT,
    "control": STUDENT,
    "deployment": {
        "false_alarms": 0.05,
        "stress": {"an unseen category": 1.0},
        "temperature": 1.2,
        "tempered": {"nll": 0.3},
        "coverage": 0.9,
        "coverage_by_class": {"no": {"coverage": 0.8, "rows": 15}},
        "decision": {
            "rows": 20,
            "periods": True,
            "options": [{"rule": RULE, "tested": {"accepted_share": 0.0}}],
            "rule": RULE,
            "tested": TEST_METRICS,
        },
        "serving": {
            "ensemble": {
                "bytes": 848,
                "seconds": {"1": 0.1, "256": 0.2},
                "scaled": "5 of 20 members",
            }
        },
    },
    "versions": {"python": "3.14.0"},
    "hardware": {"cpu": "EPYC", "gpu": "H100", "threads": 1, "processes": 2},
}
EVALUATION = {
    "format": 1,
    "run": "outputs/loans",
    "input": "new.csv",
    "ood": None,
    "verdict": {"decision": "ship", "sentences": ["Ship it."], "warnings": []},
    "notices": [],
    "findings": [FINDING],
    "moves": [{"what": "age", "how": "is higher", "since": "the first rows", "percent": "40"}],
}
DRIFT_REFERENCE = {
    "rows": 100,
    "columns": {
        "age": {"feature": 0, "edges": [0.5], "gap_index": 0, "shares": [0.4, 0.1, 0.4, 0.1]},
        "town": {"flags": [1], "shares": [0.7, 0.3]},
    },
    "row_digests": {"bucket_count": 4, "digests": ["0f"]},
}


@pytest.mark.parametrize(
    ("record_type", "stored"),
    [
        (RunRecord, RUN),
        (RunRecord, RUN | {"deployment": {}}),
        (RunRecord, RUN | {"deployment": {"stress": {}, "decision": {}}}),
        (EvaluationRecord, EVALUATION),
        (DriftReference, DRIFT_REFERENCE),
    ],
)
def test_round_trip_preserves_stored_json(record_type, stored):
    record = record_type.from_json(stored)
    assert json.dumps(record.to_json()) == json.dumps(stored)


def test_drift_reference_infers_column_types():
    columns = DriftReference.from_json(DRIFT_REFERENCE).columns
    assert [type(column) for column in columns.values()] == [NumericBins, CategoryBins]
    assert [column.bin_count for column in columns.values()] == [4, 2]


@pytest.mark.parametrize(
    "directory", RELEASED_RUNS, ids=lambda path: str(path.relative_to(FIXTURES))
)
def test_released_run_record_loads(directory):
    stored = json.loads((directory / "run.json").read_text())
    run = RunDirectory(directory)
    assert run.record.row_counts.test == stored["rows"]["test"]
    assert run.config.data.task == stored["settings"]["data"]["task"]


@pytest.mark.parametrize(
    ("changes", "expected_reason"),
    [
        ({"teacher": {}}, "id: Field required"),
        ({"rows": {"train": "many"}}, "rows.train: Input should be a valid integer"),
        ({"findings": [{"severity": "grave"}]}, "findings.0"),
        ({"warnings": None}, "no valid findings or warnings"),
        ({"settings": {}}, "data: Field required"),
    ],
)
def test_damaged_run_record_raises_one_line_error(tmp_path, changes, expected_reason):
    stored = json.loads((TABLE_RUN / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(stored | changes))
    with pytest.raises(UserError, match=expected_reason) as caught:
        _ = RunDirectory(tmp_path).config
    assert caught.value.code == "corrupt_run"
    assert "\n" not in str(caught.value)


def test_round_trip_preserves_prediction_array_names(tmp_path):
    names = """
        ensemble_test_mean ensemble_test_total ensemble_val_ood_mean ensemble_val_ood_total
        test_labels val_labels test_blocks test_periods test_weights test_row_numbers
        example_rows example_members example_images unsure_rows unsure_texts differing_rows differing_photos
        suspect_rows suspect_texts column_names column_importance train_row_hashes classes
    """.split()  # noqa: SIM905
    stored = {name: np.array([index]) for index, name in enumerate(names)}
    for name in ("unsure_texts", "suspect_texts", "classes"):
        stored[name] = np.array([name])
    np.savez(tmp_path / "predictions.npz", **stored)

    write_predictions(tmp_path / "copy", read_predictions(tmp_path))

    with np.load(tmp_path / "copy" / "predictions.npz") as written:
        assert list(written) == names
        for name in names:
            assert np.array_equal(written[name], stored[name]), name


def test_missing_prediction_array_raises(tmp_path):
    np.savez(tmp_path / "predictions.npz", classes=["a", "b"])
    with pytest.raises(UserError, match="no array 'test_labels'"):
        read_predictions(tmp_path)
