"""Teachers and sources that a user defines outside the package."""

import re

import pytest
import torch
from helpers import ROOT, TINY

from end2_lightning import load

pytestmark = pytest.mark.usefixtures("short_detector_training", "without_figures")

# Matches the file name and the code of two examples in docs/extending.md.
EXAMPLE_PATTERN = re.compile(r"```python\n# (my_teacher\.py|my_source\.py)\n(.*?)```", re.DOTALL)
CONSTANT_TEACHER_CODE = """
import torch
from end2_lightning import Teacher

class ConstantTeacher(Teacher):
    def fit(self):
        self.logits = [torch.load(f"member{index}.pt") for index in range(self.size)]

    def label(self, member, inputs):
        return self.logits[member].expand(len(inputs), -1)
"""


def test_documented_teacher_and_source_train_student(workspace, monkeypatch):
    page = (ROOT / "docs" / "extending.md").read_text("utf-8")
    for file_name, code in EXAMPLE_PATTERN.findall(page):
        (workspace.directory / file_name).write_text(code, "utf-8")
    monkeypatch.syspath_prepend(workspace.directory)
    overrides = [
        *TINY,
        "data._target_=my_source.load",
        "teacher._target_=my_teacher.NearestNeighbors",
        "model.epochs=15",
    ]

    run = workspace.run_command(*overrides, "teacher.neighbor_count=7")
    assert run.get_method_rows("ensemble")["error"].item() < 0.1, run.stderr
    assert run.get_method_rows("end2_matched")["agreement"].item() > 0.9
    predictions = load(run.directory).predict([[1, 1], [1, -1]])
    assert predictions["prediction"].tolist() == ["even", "odd"]

    changed_run = workspace.run_command(*overrides, "teacher.neighbor_count=9")
    assert changed_run.trained_counts == (0, 1)


def test_overwritten_member_file_invalidates_cache(workspace, monkeypatch):
    (workspace.directory / "constant_teacher.py").write_text(CONSTANT_TEACHER_CODE)
    monkeypatch.syspath_prepend(workspace.directory)

    def run_with_logits(*first_class_logits):
        for index, logit in enumerate(first_class_logits):
            torch.save(torch.tensor([logit, 0.0, 0.0]), workspace.directory / f"member{index}.pt")
        return workspace.run_command(
            *TINY, "teacher._target_=constant_teacher.ConstantTeacher", "ensemble.size=2"
        )

    original_nll = run_with_logits(1.0, 0.0).get_method_rows("ensemble")["nll"].item()

    repeated_run = run_with_logits(1.0, 0.0)
    assert "1 of 1 student" in repeated_run.stdout
    assert repeated_run.trained_counts == (0, 0)

    changed_run = run_with_logits(1.0, 5.0)
    assert changed_run.trained_counts == (0, 1)
    assert changed_run.get_method_rows("ensemble")["nll"].item() > original_nll + 0.2
