"""The report of `+experiment=reproduction`."""

import shutil

import pytest
from helpers import TINY_IMAGES, merge_overrides, read_report_table

#: The files that the report needs from every job.
RESULT_FILES = ("job.json", "run.json", "results.csv", "folds.csv")


@pytest.mark.slow
@pytest.mark.usefixtures("short_detector_training")
def test_reproduction_reports_every_claim_from_small_files(workspace, image_sets):
    overrides = merge_overrides(
        *TINY_IMAGES,
        "net.widths=[4]",
        "augmentation.views=1",
        "ensemble.size=4,20",
        "temperature.initial=3,5",
        "repeats=2",
    )
    run = workspace.run_command("+experiment=reproduction", *overrides)
    assert run.exit_code == 0, run.stderr
    # The ten-class and the three-class ensemble. The jobs: 6 variants, 3 classes, 1 more size and 1 more temperature.
    assert run.trained_counts == (20 + 20, 2 * 9)
    assert set(read_report_table(run, "claims")["Claim"]) == set("12345")

    results = run.results.query("data == 'cifar10' and ensemble_size == 20")
    student_error = results.query("variant == 'end2_aux' and temperature == 3")["error"].mean()
    ensemble_error = results.query("method == 'ensemble'")["error"].item()
    error_cells = read_report_table(run, "published_classification")["EnD² + aux"][:3].tolist()
    assert float(error_cells[0].split()[0]) == pytest.approx(100 * student_error, abs=0.06)
    assert error_cells[1:] == ["10.17", "6.9"]
    ratio_cells = read_report_table(run, "published_classification_relative")["EnD² + aux"]
    assert ratio_cells[0].startswith(f"{student_error / ensemble_error:.2f}")
    assert ratio_cells[1:3].tolist() == ["1.16", "1.11"]

    copy_directory = workspace.directory / "copy"
    for name in ("sweep.json", "0/predictions.npz", "6/predictions.npz"):
        copy_file(run.directory / name, copy_directory / name)
    for path in run.directory.glob("*/*"):
        if path.name in RESULT_FILES:
            copy_file(path, copy_directory / path.relative_to(run.directory))
    assert workspace.run_command("report", f"run={copy_directory}").exit_code == 0
    for path in run.directory.glob("tables/*.md"):
        assert (copy_directory / "tables" / path.name).read_bytes() == path.read_bytes()
    assert {path.stem for path in copy_directory.glob("figures/*.pdf")} == {
        "histograms",
        "against_ensemble_size",
        "against_temperature",
        "histograms_three_classes",
        "simplex_end2_three_classes",
    }


def copy_file(source, destination):
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, destination)
