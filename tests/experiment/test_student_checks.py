"""The findings about a run's students, from synthetic result rows."""

from types import SimpleNamespace

import pandas as pd
import pytest
import torch

from end2_lightning.artifacts.run_directory import RESULT_COLUMNS
from end2_lightning.config import ExperimentConfig
from end2_lightning.experiment.student_checks import check_student_quality
from end2_lightning.losses.prediction import Prediction
from end2_lightning.tasks.classification import ClassificationTask

TEACHER_ERROR = {"error": 0.1}
HIGH_ERROR = {"error": 0.14}
DIVERGED = {"diverged": 1}


def make_results(repeat_metrics):
    """Return the results of an ensemble, and of one student repeat for each of `repeat_metrics`."""
    defaults = {"method": "end", "split": None, "diverged": 0, "agreement": 0.95}
    rows = [defaults | TEACHER_ERROR | {"method": "ensemble"}]
    for repeat, metrics in enumerate(repeat_metrics):
        rows.append(defaults | metrics | {"repeat": repeat})
    return pd.DataFrame(rows, columns=list(RESULT_COLUMNS))


def make_evaluation(saved_repeat):
    """Return a stub of a `SplitEvaluation` with 1,000 test rows."""
    teacher_prediction = Prediction(torch.ones(1000, 2), torch.ones(1000))
    split = SimpleNamespace(
        ensemble=SimpleNamespace(members=[], is_in_sample=False),
        data=SimpleNamespace(task=ClassificationTask()),
    )
    return SimpleNamespace(
        split=split,
        ensemble=SimpleNamespace(predictions={"ensemble": {"test": teacher_prediction}}),
        students=SimpleNamespace(saved_repeat=saved_repeat),
    )


@pytest.mark.parametrize(
    ("repeat_metrics", "saved_repeat", "expected_codes"),
    [
        ([HIGH_ERROR, TEACHER_ERROR, TEACHER_ERROR], 0, ["mismatch"]),
        ([TEACHER_ERROR, HIGH_ERROR, HIGH_ERROR], 0, []),
        ([DIVERGED, HIGH_ERROR], 1, ["students_diverged", "mismatch"]),
        ([DIVERGED, TEACHER_ERROR], 1, ["students_diverged"]),
        ([DIVERGED | HIGH_ERROR], 0, ["students_diverged"]),
        ([DIVERGED], None, ["students_diverged"]),
    ],
)
def test_check_student_quality_compares_only_saved_repeat(
    repeat_metrics, saved_repeat, expected_codes
):
    method = SimpleNamespace(family="end", uses_teacher=True)
    student_plan = SimpleNamespace(
        name="end", spec=SimpleNamespace(method=method), config=ExperimentConfig()
    )
    evaluation = make_evaluation(saved_repeat)
    results = make_results(repeat_metrics)

    findings = check_student_quality(
        evaluation, student_plan, results, None, has_model=saved_repeat is not None
    )

    assert [finding.code for finding in findings] == expected_codes
