"""How reports present the verdict and the models that it compares, on simulated runs."""

import numpy as np
import pytest
from simulated_runs import read_template_record, write_simulated_run

from end2_lightning.artifacts.predictions import read_predictions
from end2_lightning.artifacts.run_directory import write_table
from end2_lightning.config import ReportConfig
from end2_lightning.reporting.run_report import write_run_report
from end2_lightning.reporting.tables import build_run_arms
from end2_lightning.sweeps.aggregation import load_sweep
from end2_lightning.sweeps.report import build_differences_table
from end2_lightning.sweeps.tables import build_cost_table

pytestmark = pytest.mark.usefixtures("without_figures")

EXAMPLE_TEXTS = ["Grüezi", "a"]
STUDENT_METHODS = ["end", "end2", "end2_proxy"]


def render_report(run):
    write_run_report(run.path)
    return (run.path / "report.html").read_text("utf-8")


def encode_padded_bytes(texts):
    """Return `texts` as zero-padded UTF-8 bytes [N, 16]."""
    padded_texts = np.array([text.encode() for text in texts], "S16")
    return padded_texts.view(np.uint8).reshape(len(texts), 16)


@pytest.mark.parametrize("encode_texts", [np.array, encode_padded_bytes])
def test_example_texts_load_from_strings_or_padded_bytes(tmp_path, encode_texts):
    np.savez(
        tmp_path / "predictions.npz",
        unsure_rows=[0, 1],
        unsure_texts=encode_texts(EXAMPLE_TEXTS),
        classes=["a", "b"],
        test_labels=[0, 1],
        val_labels=[0, 1],
    )
    examples = read_predictions(tmp_path).example_groups["unsure"]
    assert examples.texts.tolist() == EXAMPLE_TEXTS


def test_report_shows_verdict_notices_and_classes_escaped(tmp_path):
    record_fields = {
        "notices": ["Left out <b>"],
        "deployment": {"coverage_by_class": {"<yes>": {"coverage": 0.004, "rows": 250}}},
    }
    page = render_report(write_simulated_run(tmp_path / "run", record_fields=record_fields))
    verdict_position = page.index("Ship this student")
    notice_position = page.index("Left out &lt;b&gt;")
    class_position = page.index("&lt;yes&gt;</td>")
    assert verdict_position < notice_position < class_position
    assert "0.4 (0.1 to 2.2)" in page
    assert "<dt>Error %</dt><dd>The fraction of rows" in page


def test_report_of_unlabeled_regression_states_units(tmp_path):
    run = write_simulated_run(
        tmp_path / "run", is_regression=True, student_results={"knowledge_mae": 0.1}
    )
    write_table(run.path / "results.csv", run.results.assign(rmse=np.nan))
    assert "units, squared" in render_report(run)


def test_run_arms_separate_control_from_student(tmp_path):
    run = write_simulated_run(tmp_path / "run", noise_scales={"control": 5})
    methods = [arm.method for arm in build_run_arms(run)]
    assert methods == ["ensemble", "individual", "end2_matched", "control"]


@pytest.mark.parametrize(
    ("control_ids", "control_names"),
    [
        (["a", "a", "a"], ["control"]),
        (["a", "a", "b"], ["control of end", "control of end2_proxy"]),
    ],
)
def test_sweep_counts_each_control_once(tmp_path, control_ids, control_names):
    for method, control_id in zip(STUDENT_METHODS, control_ids, strict=True):
        template = read_template_record()
        template["settings"]["model"]["name"] = method
        record_fields = {
            "control": template["student"] | {"id": control_id},
            "student": template["student"] | {"id": method},
            "settings": template["settings"],
        }
        write_simulated_run(
            tmp_path / method,
            row_count=50,
            noise_scales={"control": 1},
            student_results={"method": method},
            record_fields=record_fields,
        )

    sweep = load_sweep(tmp_path)
    arm_names = [arm.name for arm in sweep.arms]
    assert arm_names == ["ensemble", "individual (members)", *STUDENT_METHODS, *control_names]
    assert len(sweep.student_arms) == 3
    compared_pairs = [row[:2] for row in build_differences_table(sweep).rows]
    assert ["end2_proxy", control_names[-1]] in compared_pairs
    stage_counts = [row[:2] for row in build_cost_table(sweep, ReportConfig()).rows]
    assert ["control: training", str(len(control_names))] in stage_counts
