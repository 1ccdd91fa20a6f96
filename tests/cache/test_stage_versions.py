"""Compare a few training steps of each cached stage with recorded values.

If a test fails after a change that alters a stage's results, increment that stage's entry of
`cache.keys.STAGE_VERSIONS`, and record the new values here. Otherwise users' caches would return stale results.
tests/test_recorded.py pins the OOD detector's output for each row.
"""

import shutil

import pytest
from helpers import (
    RECORDED_TABLE_TRAINING,
    ROOT,
    TINY,
    TINY_FOLDS,
    TINY_HOLDOUT,
    TINY_IMAGES,
    make_loans_table,
)
from small_text_model import TEXT_OVERRIDES, save_texts_and_model

from end2_lightning.artifacts.bundle import read_bundle
from end2_lightning.cache.keys import STAGE_VERSIONS

pytestmark = pytest.mark.usefixtures("without_figures")

INPUT_DIRECTORY = ROOT / "tests" / "fixtures" / "v2" / "inputs"
LOANS_OVERRIDES = [
    "data=table",
    "data.path=loans.csv",
    "data.target=repaid",
    "net.width=128",
    *RECORDED_TABLE_TRAINING,
]
CLASSIFICATION_OVERRIDES = [*LOANS_OVERRIDES, *TINY_HOLDOUT]
REGRESSION_OVERRIDES = [*CLASSIFICATION_OVERRIDES, "data.target=rooms", "data.task=regression"]
CALIBRATION_OVERRIDES = [
    "calibration.temperature=true",
    "calibration.coverage=0.8",
    "data.validation_size=60",
]
# The tuned values and the automatic precision may change without a new version.
PINNED_OVERRIDES = ["trainer.precision=32", "model.lr=0.02", "model.label_weight=0"]
# The gradient of a bias before batch norm is only rounding error, which Adam scales up to full steps in float32.
BATCH_NORM_OVERRIDES = ["net.batch_norm=true", "trainer.precision=64-true"]
PHOTO_OVERRIDES = [
    "data=photos",
    f"data.path={INPUT_DIRECTORY}/pictures",
    "data.image_size=16",
    "data.split=random",
    "net.image_size=16",
    "control=false",
    "ensemble.backbones=[vit:head]",
    "ensemble.size=2",
    "ensemble.epochs=2",
    "teacher.head_steps=20",
    "student_net.name=vit",
    "model.epochs=2",
    "auxiliary.synthetic_rows=8",
    "augmentation.views=2",
]
TRAINING_CASES = {
    "spiral": [
        *TINY,
        "model=end2",
        "temperature=annealed",
        "ensemble.adversarial=true",
        *BATCH_NORM_OVERRIDES,
    ],
    "images": ["data=cifar10", *TINY_IMAGES, "net.widths=[4]", *PINNED_OVERRIDES],
    "table": REGRESSION_OVERRIDES,
    "trees": [*CLASSIFICATION_OVERRIDES, "teacher=trees", "teacher.max_trees=3", "control=false"],
    "text": [*TEXT_OVERRIDES, *PINNED_OVERRIDES, "student_net.tune=all", "model.warm_start=false"],
    "text_from_head": [
        *TEXT_OVERRIDES,
        *PINNED_OVERRIDES,
        "ensemble.backbones=[small:head,small:top]",
    ],
    "photos": [*PHOTO_OVERRIDES, *PINNED_OVERRIDES, "model.lr=0.001"],
}
CALIBRATION_CASES = {
    "classification": [*CLASSIFICATION_OVERRIDES, *CALIBRATION_OVERRIDES],
    "regression": [*REGRESSION_OVERRIDES, *CALIBRATION_OVERRIDES],
}

# The versions under which all the values below were recorded.
RECORDED_VERSIONS = {"members": 1, "trees": 2, "outputs": 1, "students": 2, "evaluation": 13}
# The ensemble's NLL (members, trees, outputs), and the student's NLL and mean KL (students).
RECORDED_METRICS = {
    "spiral": [0.97496, 1.07178, 0.24737],
    "images": [2.32066, 2.35170, 0.02030],
    "table": [2.30964, 2.01497, 0.10081],
    "trees": [0.59222, 0.64747, 0.00345],
    "text_from_head": [0.25327, 0.13806, 0.24225],
    "photos": [0.11837, 0.08552, 0.00832],
    "text": [0.49460, 0.83426, 0.36657],
}
# The folds' NLL, and the fraction and the error of the accepted rows (evaluation).
RECORDED_DECISION_METRICS = [0.2687, 0.8367, 0.0637]
# The saved model's temperature, conformal score and OOD threshold (evaluation).
RECORDED_CALIBRATIONS = {
    "classification": [0.9867, 0.1655, 4.845],
    "regression": [1.081, 1.0335, 4.860],
}


def test_recorded_versions_are_current():
    assert STAGE_VERSIONS == RECORDED_VERSIONS


@pytest.mark.parametrize("case_name", TRAINING_CASES)
def test_training_metrics_match_recorded_values(workspace, image_sets, case_name):
    make_loans_table(200).to_csv(workspace.directory / "loans.csv", index=False)
    if case_name.startswith("text"):
        save_texts_and_model(workspace.directory)
    shutil.copytree(INPUT_DIRECTORY / "vit", workspace.directory / "vit")

    results = workspace.run_command(*TRAINING_CASES[case_name]).results

    ensemble_row = results.iloc[0]
    student_row = results.iloc[-1]
    actual = [float(ensemble_row["nll"]), float(student_row["nll"]), float(student_row["mean_kl"])]
    assert actual == pytest.approx(RECORDED_METRICS[case_name], abs=3e-3), f"{case_name}: {actual}"


@pytest.mark.parametrize("case_name", CALIBRATION_CASES)
def test_calibration_and_ood_threshold_match_recorded_values(workspace, case_name):
    make_loans_table(300).to_csv(workspace.directory / "loans.csv", index=False)

    run = workspace.run_command(*CALIBRATION_CASES[case_name])

    metadata = read_bundle(run.directory).metadata
    temperature, conformal_score, ood_threshold = RECORDED_CALIBRATIONS[case_name]
    assert metadata.temperature == pytest.approx(temperature, rel=0.02)
    assert metadata.conformal_score == pytest.approx(conformal_score, rel=0.02)
    # The tolerance is wider because the OOD detector trains a network.
    assert metadata.ood_threshold == pytest.approx(ood_threshold, rel=0.15)


def test_cross_validated_decision_metrics_match_recorded_values(workspace):
    make_loans_table(300).to_csv(workspace.directory / "loans.csv", index=False)
    overrides = [
        "data.folds=2",
        "evaluation.fold_steps=0.4",
        "decision.max_error=0.1",
        *TINY_FOLDS,
        "teacher.max_trees=20",
        "ensemble.size=4",
    ]

    student_row = workspace.run_command(*LOANS_OVERRIDES, *overrides).results.iloc[-1]

    actual = student_row[["nll", "accepted_share", "accepted_error"]].tolist()
    assert actual == pytest.approx(RECORDED_DECISION_METRICS, abs=0.02)
