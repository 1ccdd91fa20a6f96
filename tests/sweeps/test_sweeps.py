"""Sweeps and studies in one process: their merged results, their report and their claims."""

import json
import shutil

import pandas as pd
import pytest
from helpers import ROOT, TINY, TINY_IMAGES, Workspace, merge_overrides, read_report_table
from omegaconf import OmegaConf

from end2_lightning.sweeps.aggregation import load_sweep
from end2_lightning.sweeps.claim_tables import build_claims_table
from end2_lightning.sweeps.claims import evaluate_claims
from end2_lightning.sweeps.figures import assign_line_styles

pytestmark = pytest.mark.usefixtures("short_detector_training")

FOLD_COUNT = 20
#: The 97.5% quantile of Student's t distribution with one degree of freedom.
T_QUANTILE = 12.7062
SIZE_ABLATION = [
    "+experiment=size_ablation",
    "-m",
    *TINY,
    "ensemble.size=4,20",
    "repeats=2",
    "model=end,end2",
]


def read_swept_values(study, key):
    config = OmegaConf.load(ROOT / "conf" / "experiment" / f"{study}.yaml")
    sweeper = config.hydra.sweeper
    grid = sweeper.grids.sizes if "grids" in sweeper else sweeper.params
    return grid[key].split(",")


def list_figure_files(run):
    return {path.name for path in (run.directory / "figures").iterdir()}


def assert_silent_success(run):
    assert run.exit_code == 0, run.stderr
    assert run.filtered_stderr == ""


@pytest.mark.parametrize(
    ("study", "key", "expected"),
    [
        ("size_ablation", "ensemble.size", "1,2,3,4,6,8,10,13,16,20,25,30,45,60,75,100"),
        ("temperature_ablation", "temperature.initial", "1,2,3,4,5,7.5,10,15,20"),
    ],
)
def test_study_sweeps_published_values(study, key, expected):
    assert read_swept_values(study, key) == expected.split(",")


@pytest.fixture(scope="module")
def size_ablation(tmp_path_factory, short_detector_training):
    """The run of `SIZE_ABLATION`, in a workspace with an empty cache."""
    workspace = Workspace(tmp_path_factory.mktemp("size_ablation"))
    run = workspace.run_command(*SIZE_ABLATION)
    assert_silent_success(run)
    return run


def test_size_ablation_trains_each_member_once(size_ablation):
    assert size_ablation.trained_counts == (20, 8)
    row_counts = size_ablation.results.groupby("method").size().to_dict()
    assert row_counts == {"ensemble": 2, "individual": 24, "end": 4, "end2": 4}
    ensembles = size_ablation.get_method_rows("ensemble")
    assert ensembles[["repeat", "auxiliary_size", "temperature"]].isna().all(axis=None)


def test_size_ablation_writes_figures_latex_and_claims(size_ablation):
    figure_paths = (size_ablation.directory / "figures").glob("against_ensemble_size.*")
    assert {path.suffix for path in figure_paths} == {".png", ".pdf"}
    assert r"\toprule" in (size_ablation.directory / "tables" / "ood.tex").read_text("utf-8")
    assert set(read_report_table(size_ablation, "claims")["Claim"]) == {"3"}


def test_size_ablation_page_leads_with_summary_and_figure(size_ablation):
    body = (size_ablation.directory / "report.html").read_text("utf-8").partition("<body>")[2]
    students = size_ablation.get_method_rows("end2")
    largest_error = students.query("ensemble_size == 20")["error"].mean()
    introduction = body.partition("<p>")[2].partition("</p>")[0]
    assert introduction.startswith("For EnD², the error ")
    assert f"{100 * largest_error:.2f}%" in introduction
    assert body.index("<figure>") < body.index("<table>")


def test_paper_table_ranks_within_each_ensemble_size(size_ablation):
    table = read_report_table(size_ablation, "paper")
    networks = table[table["Method"] != "Ensemble"]
    assert set(networks["Members, M"]) == {"4", "20"}
    for _, cells in networks.groupby("Members, M")["NLL"]:
        nlls = cells.str.extract(r"([\d.]+)")[0].astype(float)
        assert cells.str.startswith("**").tolist() == (nlls == nlls.min()).tolist()
    latex = (size_ablation.directory / "tables" / "paper.tex").read_text("utf-8")
    assert "Intervals cover the test rows for Ensemble; in the other rows, the seeds." in latex


def test_ensembles_and_their_members_have_distinct_line_styles(size_ablation):
    arms = load_sweep(size_ablation.directory).arms
    styles = assign_line_styles(arms).values()
    assert len({(style.color, style.linestyle) for style in styles}) == len(arms) == 8


def test_differences_table_has_paired_t_intervals(size_ablation):
    end2_nlls = size_ablation.get_method_rows("end2").query("ensemble_size == 20")["nll"]
    end_nlls = size_ablation.get_method_rows("end").query("ensemble_size == 20")["nll"]
    differences = end2_nlls.to_numpy() - end_nlls.to_numpy()
    margin = T_QUANTILE * differences.std(ddof=1) / 2**0.5

    table = read_report_table(size_ablation, "differences").set_index(["Method", "Minus"])
    cell = table["NLL"]["end2, ensemble_size=20", "end, ensemble_size=20"]
    assert cell == f"{differences.mean():+.3f} ± {margin:.3f}"


def test_repeated_sweep_is_cached_and_reported_without_cache(size_ablation, workspace):
    cache_directory = workspace.directory / "cache"
    shutil.copytree(size_ablation.directory.parent / "cache", cache_directory)
    run = workspace.run_command(*SIZE_ABLATION)
    assert run.trained_counts == (0, 0)
    assert "4 of 4 jobs came from the cache" in run.stdout
    pd.testing.assert_frame_equal(size_ablation.results, run.results)

    shutil.rmtree(cache_directory)
    (run.directory / "results.csv").unlink()
    # With this price and speed, one second costs 1,000 dollars.
    report = workspace.run_command(
        "report", f"run={run.directory}", "report.hourly_price=7200000", "report.speed_ratio=2"
    )
    assert report.exit_code == 0
    pd.testing.assert_frame_equal(size_ablation.results, run.results)

    member_costs = read_report_table(run, "cost").set_index("Stage").loc["Members: training"]
    train_seconds = size_ablation.get_method_rows("ensemble")["train_seconds"].max()
    assert member_costs["Models"] == "20"
    assert float(member_costs["Dollars"]) == pytest.approx(1000 * train_seconds, rel=0.01)


@pytest.mark.parametrize(
    ("study", "overrides", "column", "expected_values"),
    [
        ("temperature_ablation", ["temperature.initial=1,5"], "temperature", [1, 5]),
        ("auxiliary_ablation", ["model=end2"], "auxiliary_size", [0, 20, 50, 100, 200, 500, 1000]),
        ("comparison", [], "variant", read_swept_values("comparison", "variant")),
        ("spiral", [], "variant", read_swept_values("spiral", "variant")),
    ],
)
def test_study_runs_without_multirun_flag(
    shared_workspace, study, overrides, column, expected_values
):
    run = shared_workspace.run_command(f"+experiment={study}", *TINY, "repeats=2", *overrides)
    assert_silent_success(run)
    assert run.results[column].dropna().tolist()[::2] == expected_values
    assert len(run.get_method_rows("ensemble")) == 1
    claim_numbers = read_report_table(run, "claims")["Claim"].tolist()
    assert ("4" in claim_numbers) == (study == "temperature_ablation")

    if study == "spiral":
        published = read_report_table(run, "published").set_index("Variant")
        assert published["Reproduction"]["end2_aux"] == "4.67 ± 3.26"
        assert {"maps.pdf", "data_set.pdf"} <= list_figure_files(run)
    if study == "comparison":
        assert read_report_table(run, "classification_relative")["NLL"][0] == "1.00"
        assert "histograms.png" in list_figure_files(run)


def test_three_class_study_draws_simplex(workspace, image_sets):
    run = workspace.run_command("+experiment=three_class", "-m", *TINY_IMAGES, "net.widths=[4]")
    assert run.exit_code == 0, run.stderr
    assert {"simplex_end2.png", "simplex_end2_matched.png"} <= list_figure_files(run)
    assert set(read_report_table(run, "fidelity")["Interval covers"]) == {"seeds", "test rows"}


@pytest.mark.usefixtures("tables_only")
def test_custom_sweep_adds_columns_and_teacher_intervals(shared_workspace):
    run = shared_workspace.run_command(
        "-m", *TINY, "ensemble.seed=0,1", "model.lr=0.01,0.02", "net.depth=1,2"
    )
    ensembles = run.get_method_rows("ensemble")
    assert ensembles["ensemble_seed"].tolist() == [0, 0, 1, 1]
    assert ensembles["net.depth"].tolist() == [1, 2, 1, 2]
    assert ensembles["model.lr"].isna().all()
    assert run.get_method_rows("end2_matched")["model.lr"].tolist() == [0.01, 0.01, 0.02, 0.02] * 2
    assert set(read_report_table(run, "classification")["Interval covers"]) == {
        "teachers and seeds"
    }


@pytest.mark.usefixtures("tables_only")
def test_every_table_notes_config_differences(shared_workspace):
    group_directory = shared_workspace.directory / "my_conf" / "model"
    group_directory.mkdir(parents=True)
    model_config = "{name: mine, _target_: end2, lr: 0.05, label_weight: 2}"
    (group_directory / "mine.yaml").write_text(model_config)
    run = shared_workspace.run_command(
        "-m", *TINY, "model=mine,end2,end", "--config-dir", "my_conf"
    )

    expected_note = (
        "The methods differ in model.lr (0.05 for mine, otherwise 0.02); "
        "model.label_weight (2 for mine, otherwise 0)."
    )
    assert expected_note in run.stdout
    table_paths = list((run.directory / "tables").glob("*.md"))
    assert len(table_paths) > 5
    for path in table_paths:
        assert expected_note in path.read_text("utf-8")


@pytest.mark.usefixtures("tables_only")
def test_sweep_over_ood_sets_scores_each_set(workspace, image_sets):
    shutil.copy(image_sets / "cifar10.npz", image_sets / "lsun.npz")
    run = workspace.run_command(
        "-m", "data=cifar10", *TINY_IMAGES, "net.widths=[4]", "data.ood_sets=[lsun],[tinyimagenet]"
    )
    assert run.trained_counts == (2, 1)
    for method in ("ensemble", "end2_matched"):
        results = run.get_method_rows(method)
        assert results["ood_set"].tolist() == ["lsun", "tinyimagenet"]
        assert results["ood_auroc_total"].nunique() == 2


def test_shift_table_averages_corruptions(workspace, image_sets):
    run = workspace.run_command(
        "-m",
        "data=cifar10",
        *TINY_IMAGES,
        "net.widths=[4]",
        "model=end,end2_matched",
        "evaluation.shift=true",
    )
    assert run.exit_code == 0, run.stderr
    table = read_report_table(run, "shift").set_index(["Metric", "Method"])
    assert table.loc["ECE %"].index.tolist() == ["Ensemble", "Members", "EnD", "EnD² (matched)"]
    shift_results = pd.read_csv(run.directory / "1" / "shift.csv").query("strength == 4")
    for method, label in (("individual", "Members"), ("end2_matched", "EnD² (matched)")):
        expected_ece = 100 * shift_results[shift_results["method"] == method]["ece"].mean()
        assert float(table["Strength 4"]["ECE %", label]) == pytest.approx(expected_ece, abs=0.006)
    assert "shift.pdf" in list_figure_files(run)


@pytest.mark.usefixtures("tables_only")
def test_ineffective_swept_key_adds_no_duplicate_rows(shared_workspace):
    run = shared_workspace.run_command("-m", *TINY, "temperature.initial=1,2")
    assert len(run.get_method_rows("end2_matched")) == 1
    assert run.stderr.count("has no effect") == 1


@pytest.mark.usefixtures("tables_only")
def test_failed_job_is_reported_with_other_results(shared_workspace):
    run = shared_workspace.run_command("-m", *TINY, "model=prior_network,end", "auxiliary=none")
    message = run.assert_user_error("jobs_failed")
    assert "Job 0 (model=prior_network): model=prior_network" in message
    assert "auxiliary" in message
    assert len(run.get_method_rows("end")) == 1
    assert "Failed: Job 0 (model=prior_network)" in (run.directory / "report.html").read_text(
        "utf-8"
    )


def test_tables_show_means_with_and_without_diverged_runs(shared_workspace):
    single_run = shared_workspace.run_command(*TINY, "repeats=4")
    errors = single_run.get_method_rows("end2_matched")["error"]
    error_limit = errors.max() - 1e-6
    diverged_count = (errors > error_limit).sum()
    converged_errors = errors[errors < error_limit]
    run = shared_workspace.run_command("-m", *TINY, "repeats=4", f"data.error_limit={error_limit}")

    student_row = read_report_table(run, "classification").iloc[-1]
    assert student_row["Runs"] == f"4 ({diverged_count} diverged)"
    assert student_row["Error %"].startswith(f"{100 * errors.mean():.2f}")
    converged_row = read_report_table(run, "classification_converged").iloc[-1]
    assert converged_row["Error %"].startswith(f"{100 * converged_errors.mean():.2f}")


def write_student_errors(job_directory, errors, test_standard_error=0.0):
    """Replace a job's students with one for each of the `errors`, whose folds have `test_standard_error`."""
    results_path = job_directory / "results.csv"
    results = pd.read_csv(results_path)
    teacher_rows = results[results["repeat"].isna()]
    student_rows = results.iloc[[-1] * len(errors)].assign(repeat=range(len(errors)), error=errors)
    pd.concat([teacher_rows, student_rows]).to_csv(results_path, index=False)

    method = results["method"].iloc[-1]
    deviation = test_standard_error / (FOLD_COUNT - 1) ** 0.5
    folds = []
    for repeat, error in enumerate(errors):
        for fold in range(FOLD_COUNT):
            fold_error = error + (-1) ** fold * deviation
            folds.append({"method": method, "repeat": repeat, "fold": fold, "error": fold_error})
    folds_path = job_directory / "folds.csv"
    columns = pd.read_csv(folds_path).columns
    pd.DataFrame(folds, columns=columns).to_csv(folds_path, index=False)


def evaluate_claim(sweep_directory, claim_number):
    """Return the first row of the claims table for `claim_number` by column heading, and the table's `Note`."""
    sweep = load_sweep(sweep_directory)
    table = build_claims_table(sweep, evaluate_claims(sweep))
    claims = pd.DataFrame(table.rows, columns=table.header).assign(Note=table.note)
    return claims[claims["Claim"] == str(claim_number)].iloc[0]


@pytest.mark.usefixtures("tables_only")
def test_temperature_claim_follows_error_differences(shared_workspace):
    run = shared_workspace.run_command(
        "+experiment=temperature_ablation", *TINY, "temperature.initial=1,5", "repeats=2"
    )
    write_student_errors(run.directory / "1", [0.030, 0.031])
    cases = [
        ([0.0800, 0.0811], 0.001, "supported"),
        ([0.0300, 0.0311], 0.001, "contradicted"),
        ([0.02, 0.09], 0.001, "undecided"),
        ([0.0800, 0.0811], 0.03, "undecided"),
    ]
    for low_temperature_errors, test_standard_error, expected_verdict in cases:
        write_student_errors(run.directory / "0", low_temperature_errors, test_standard_error)
        claim = evaluate_claim(run.directory, 4)
        assert claim["Verdict"] == expected_verdict
    assert claim["Note"].endswith(
        "Changed recipe: data.train_size=240 ensemble.size=3 ensemble.epochs=2 model.epochs=2."
    )


@pytest.mark.usefixtures("tables_only")
def test_size_claim_requires_independent_teachers(workspace):
    # With this learning rate the members stay random, so the ensembles differ only by sampling error.
    overrides = [
        "ensemble.size=5,20",
        "ensemble.seed=0,1",
        "ensemble.lr=1e-12",
        "model=end2_matched",
        "repeats=1",
    ]
    run = workspace.run_command("+experiment=size_ablation", *merge_overrides(*TINY, *overrides))
    claim = evaluate_claim(run.directory, 3)
    assert claim["Verdict"] == "undecided"
    conditions = read_report_table(run, "claim_conditions")
    assert set(conditions["Interval covers"]) == {"test rows, teachers and seeds"}
    assert "Missing" not in claim["Evidence"]
    assert "ensemble.lr=1e-12" in claim["Note"]

    jobs = load_sweep(run.directory).jobs
    for job in jobs:
        if job.override_values["ensemble.size"] == "20":
            write_student_errors(job.run.path, [0.030, 0.031])
        else:
            write_student_errors(job.run.path, [0.050, 0.051], test_standard_error=0.001)
    assert evaluate_claim(run.directory, 3)["Verdict"] == "supported"

    for job in jobs:
        if job.override_values["ensemble.seed"] == "1":
            shutil.rmtree(job.run.path)
    claim = evaluate_claim(run.directory, 3)
    assert claim["Verdict"] == "undecided"
    assert claim["Evidence"].startswith("Missing: independent teachers; add ensemble.seed=0,1,2.")


def test_reused_directory_holds_latest_sweep_and_refresh_applies_once(workspace):
    sweep_directory = workspace.directory / "reused"
    directory_override = f"hydra.sweep.dir={sweep_directory}"
    workspace.run_command("-m", *TINY, "model.epochs=1,2,3", directory_override)
    run = workspace.run_command("-m", *TINY, "seed=0,3", "refresh=all", directory_override)
    assert "3 members and 2 students" in run.stdout
    results = pd.read_csv(sweep_directory / "results.csv")
    assert results["seed"].dropna().tolist() == [0, 3]
    assert not list((sweep_directory / "figures").glob("against_*"))


@pytest.mark.usefixtures("tables_only")
def test_report_merges_separate_runs_and_names_killed_run(shared_workspace):
    directory = shared_workspace.directory / "runs"
    for model in ("end", "end2", "end2_proxy"):
        shared_workspace.run_command(*TINY, f"model={model}", f"hydra.run.dir={directory / model}")
    record_path = directory / "end2" / "job.json"
    record = json.loads(record_path.read_text())
    record["failure"] = "It did not finish."
    record_path.write_text(json.dumps(record))

    assert shared_workspace.run_command("report", f"run={directory}").exit_code == 0
    results = pd.read_csv(directory / "results.csv")
    assert set(results["method"]) == {"ensemble", "individual", "end", "end2_proxy"}
    assert "Job end2 (model=end2): It did not finish." in (directory / "report.html").read_text(
        "utf-8"
    )


@pytest.mark.parametrize(
    ("arguments", "code", "expected_text"),
    [
        ([], "missing_setting", "run=DIR"),
        (["run=absent"], "run_not_found", "absent"),
        (["run=."], "run_not_found", "no finished run"),
        (["rnu=."], "unknown_setting", "run?"),
    ],
)
def test_report_raises_on_invalid_arguments(workspace, arguments, code, expected_text):
    run = workspace.run_command("report", *arguments)
    assert expected_text in run.assert_user_error(code)


@pytest.mark.usefixtures("tables_only")
def test_invalid_sweep_preserves_previous_results(workspace):
    run = workspace.run_command("-m", *TINY, "model=end,end2")
    expected_results = run.results
    invalid_run = workspace.run_command(
        "-m", *TINY, "model=end,end3", f"hydra.sweep.dir={run.directory}"
    )
    assert "end3" in invalid_run.assert_user_error("invalid_choice")
    pd.testing.assert_frame_equal(run.results, expected_results)
    assert len(load_sweep(run.directory).jobs) == 2
