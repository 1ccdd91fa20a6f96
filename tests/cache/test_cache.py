"""What the cache reuses, what invalidates it, and how it recovers from killed runs and damaged files."""

import shutil
import signal
import sys

import pytest
import torch
from helpers import ROOT, TINY
from pandas.testing import assert_frame_equal
from small_text_model import TEXT_OVERRIDES, TEXT_TABLE, save_texts_and_model

from end2_lightning import load
from end2_lightning.cache import keys
from end2_lightning.config import TrainingConfig
from end2_lightning.models.mlp import MLP
from end2_lightning.teachers import ensemble

pytestmark = pytest.mark.usefixtures("short_detector_training", "without_figures")

# The environment variables select the network, counted from 1, that kills the process or gets NaN weights.
NETWORK_CODE = """
import os, torch
from shapes import WIDTH

class Net(torch.nn.Sequential):
    prepared_count = 0

    def __init__(self, input_shape, output_size):
        super().__init__(torch.nn.Linear(input_shape[0], WIDTH), torch.nn.Tanh(), torch.nn.Linear(WIDTH, output_size))

    def prepare(self, sample):
        Net.prepared_count += 1
        if str(Net.prepared_count) == os.environ.get("KILL_AT_NETWORK"):
            os.kill(os.getpid(), 9)
        if str(Net.prepared_count) == os.environ.get("NAN_AT_NETWORK"):
            self[0].weight.data.fill_(float("nan"))
"""
LOSS_CODE = """
from end2_lightning import DirichletMethod


class Loss(DirichletMethod):
    def targets(self, teacher, temperature):
        return teacher.softmax(-1).mean(1)

    def loss(self, outputs, targets, temperature):
        return (self.predict(outputs).mean - targets).abs().pow(2).sum(-1)
"""
USER_MODULES = {"user_net": NETWORK_CODE, "user_loss": LOSS_CODE, "shapes": "WIDTH = 5"}
USER_CODE_OVERRIDES = [*TINY, "net._target_=user_net.Net", "model._target_=user_loss.Loss"]


@pytest.fixture
def write_user_modules(workspace, monkeypatch):
    """Write `USER_MODULES`, and return a function that rewrites them with changes, as if for a new process."""

    def write_modules(**changed_modules):
        for module_name, code in (USER_MODULES | changed_modules).items():
            (workspace.directory / f"{module_name}.py").write_text(code)
            sys.modules.pop(module_name, None)
        keys._read_module.cache_clear()

    monkeypatch.syspath_prepend(workspace.directory)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write_modules()
    return write_modules


def patch_default_clip(monkeypatch):
    """Simulate a release that changes the default of the training setting `clip` to 0.5."""
    monkeypatch.setattr(TrainingConfig, "clip", 0.5)
    monkeypatch.setattr(TrainingConfig.__dataclass_fields__["clip"], "default", 0.5)


def get_member_nlls(run):
    return run.get_method_rows("individual")["nll"].tolist()


def test_run_trains_only_uncached_models(workspace):
    first_run = workspace.run_command(*TINY)
    assert first_run.trained_counts == (3, 1)

    repeated_run = workspace.run_command(*TINY)
    assert repeated_run.trained_counts == (0, 0)
    assert "3 of 3 members" in repeated_run.stdout
    assert_frame_equal(first_run.results, repeated_run.results)

    larger_run = workspace.run_command(*TINY, "ensemble.size=5")
    assert larger_run.trained_counts == (2, 1)
    assert get_member_nlls(larger_run)[:3] == get_member_nlls(first_run)

    assert workspace.run_command(*TINY, "repeats=2").trained_counts == (0, 1)
    assert workspace.run_command(*TINY, "refresh=student").trained_counts == (0, 1)

    refreshed_run = workspace.run_command(*TINY, "refresh=all")
    assert refreshed_run.trained_counts == (3, 1)
    assert_frame_equal(first_run.deterministic_results, refreshed_run.deterministic_results)


def test_member_key_depends_only_on_member_settings(workspace):
    def get_member_key(*overrides):
        plan = workspace.prepare_experiment(*TINY, *overrides)
        return plan.ensemble.teachers[0].key.name

    default_key = get_member_key()
    unrelated_overrides = [
        "ensemble.size=9",
        "model=end",
        "model.lr=1",
        "seed=3",
        "repeats=2",
        "auxiliary=none",
    ]
    assert get_member_key(*unrelated_overrides) == default_key

    member_overrides = [
        "ensemble.seed=1",
        "ensemble.lr=0.1",
        "ensemble.loss=brier",
        "net.width=7",
        "data.seed=1",
        "data.scaling=none",
        "+trainer.limit_train_batches=1",
        "trainer=ddp",
    ]
    changed_keys = {get_member_key(override) for override in member_overrides}
    assert len(changed_keys) == len(member_overrides)
    assert default_key not in changed_keys


def test_changed_network_default_invalidates_cache(workspace, monkeypatch):
    original_run = workspace.run_command(*TINY, "~net.input_gain")
    assert original_run.trained_counts == (3, 1)
    explicit_default_run = workspace.run_command(*TINY, "net.input_gain=1.0")
    assert explicit_default_run.trained_counts == (0, 0)

    *other_defaults, _ = MLP.__init__.__defaults__  # the last default belongs to `input_gain`
    monkeypatch.setattr(MLP.__init__, "__defaults__", (*other_defaults, 2.0))
    changed_run = workspace.run_command(*TINY, "~net.input_gain")

    assert changed_run.trained_counts == (3, 1)
    assert changed_run.results["nll"][0] != original_run.results["nll"][0]


def test_changed_training_default_changes_keys(workspace, monkeypatch):
    def get_keys(clip):
        plan = workspace.prepare_experiment(*TINY, f"ensemble.clip={clip}", f"model.clip={clip}")
        member_key = plan.ensemble.teachers[0].key
        student_key = plan.students.make_config_key(plan.splits[0])
        return {member_key.name, student_key.name}

    original_keys = get_keys(TrainingConfig.clip)
    patch_default_clip(monkeypatch)
    assert get_keys(TrainingConfig.clip).isdisjoint(original_keys)


def test_changed_training_default_ignores_legacy_cache(workspace, monkeypatch):
    """The keys of the first release omit a training setting that was at its default."""
    fixture_directory = ROOT / "tests" / "fixtures" / "v1"
    shutil.copytree(fixture_directory / "cache", workspace.directory / "cache")
    legacy_overrides = (fixture_directory / "command.txt").read_text().split()

    def is_member_cached(*overrides):
        plan = workspace.prepare_experiment(*legacy_overrides, *overrides)
        return plan.ensemble.teachers[0].cache_directory.read_entry(0) is not None

    assert is_member_cached()
    patch_default_clip(monkeypatch)
    assert not is_member_cached("ensemble.clip=0.5")


def test_cached_models_are_saved_with_renamed_text_column(workspace):
    save_texts_and_model(workspace.directory)
    assert workspace.run_command(*TEXT_OVERRIDES).trained_counts == (2, 1)
    renamed_table = TEXT_TABLE.rename(columns={"message": "body"})
    renamed_table.to_csv(workspace.directory / "texts.csv", index=False)

    run = workspace.run_command(*TEXT_OVERRIDES)

    assert run.exit_code == 0, run.stderr
    assert run.trained_counts == (0, 0)
    assert len(load(run.directory).predict(renamed_table)) == len(renamed_table)


def test_cached_students_need_no_teacher_outputs(workspace):
    first_run = workspace.run_command(*TINY)
    assert workspace.run_command("cache", "prune=outputs").exit_code == 0

    repeated_run = workspace.run_command(*TINY)

    assert repeated_run.exit_code == 0, repeated_run.stderr
    assert repeated_run.trained_counts == (0, 0)
    assert not list((workspace.directory / "cache").rglob("outputs/*/*.safetensors"))
    assert_frame_equal(first_run.results, repeated_run.results)


def test_cache_command_prunes_jobs_of_earlier_releases(workspace):
    entry_path = workspace.directory / "cache" / "v1" / "jobs" / ("0" * 24) / "files.safetensors"
    entry_path.parent.mkdir(parents=True)
    entry_path.write_bytes(b"results")

    assert "jobs" in workspace.run_command("cache").stdout
    assert workspace.run_command("cache", "prune=jobs").exit_code == 0
    assert not entry_path.exists()


def test_rerun_into_directory_preserves_user_files(workspace):
    output_directory = workspace.directory / "paper"
    model_directory = output_directory / "model"
    workspace.run_command(*TINY, f"hydra.run.dir={output_directory}")
    (model_directory / "notes.txt").write_text("a user's file")
    # If bundle.json existed, the diverged run would be rejected in order to keep this model.
    (model_directory / "bundle.json").unlink()

    workspace.run_command(*TINY, f"hydra.run.dir={output_directory}", "model.lr=1e30")

    assert [path.name for path in model_directory.iterdir()] == ["notes.txt"]


def test_seed_zero_is_reproducible(workspace):
    def train_student(seed):
        run = workspace.run_command(*TINY, f"seed={seed}", "refresh=student")
        return run.results["nll"].iloc[-1]

    seed_zero_nll = train_student(seed=0)
    assert train_student(seed=1) != seed_zero_nll
    assert train_student(seed=0) == seed_zero_nll


def test_edited_user_code_invalidates_dependent_models(workspace, write_user_modules):
    assert workspace.run_command(*USER_CODE_OVERRIDES).trained_counts == (3, 1)

    write_user_modules(user_net=f"# a comment\n{NETWORK_CODE}")
    assert workspace.run_command(*USER_CODE_OVERRIDES).trained_counts == (0, 0)

    write_user_modules(user_loss=LOSS_CODE.replace("pow(2)", "pow(3)"))
    assert workspace.run_command(*USER_CODE_OVERRIDES).trained_counts == (0, 1)

    write_user_modules(shapes="WIDTH = 6")
    assert workspace.run_command(*USER_CODE_OVERRIDES).trained_counts == (3, 1)


def test_killed_run_resumes_from_cached_members(workspace, write_user_modules, forks):
    overrides = [*USER_CODE_OVERRIDES, "ensemble.size=5"]
    environment = workspace.get_environment() | {"KILL_AT_NETWORK": "3"}
    killed_run = forks.run(workspace, *overrides, environment=environment)
    assert killed_run.exit_code == -signal.SIGKILL, killed_run.stderr

    resumed_run = workspace.run_command(*overrides)

    assert resumed_run.trained_counts == (3, 1)
    uninterrupted_run = workspace.run_command(*overrides, "refresh=all")
    assert_frame_equal(resumed_run.deterministic_results, uninterrupted_run.deterministic_results)


def test_diverged_member_is_reported_and_excluded(workspace, write_user_modules, monkeypatch):
    monkeypatch.setenv("NAN_AT_NETWORK", "2")

    run = workspace.run_command(*USER_CODE_OVERRIDES)

    assert run.get_method_rows("individual")["diverged"].tolist() == [0, 1, 0]
    ensemble_row = run.get_method_rows("ensemble")
    assert ensemble_row["ensemble_size"].item() == 3
    assert ensemble_row["members_used"].item() == 2
    assert run.results["nll"].isna().sum() == 1
    assert "the teacher has 2" in (run.directory / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    "corrupt_content",
    [lambda content: content[:-9], lambda content: content[:-1] + b"\x55"],
    ids=["truncated", "modified"],
)
def test_damaged_entries_are_reported_and_recomputed(workspace, corrupt_content):
    first_run = workspace.run_command(*TINY)
    for path in (workspace.directory / "cache").rglob("*.safetensors"):
        path.write_bytes(corrupt_content(path.read_bytes()))

    repeated_run = workspace.run_command(*TINY)

    assert repeated_run.trained_counts == (3, 1)
    assert "is damaged" in repeated_run.stderr
    assert_frame_equal(first_run.deterministic_results, repeated_run.deterministic_results)


def test_chunked_outputs_match_direct_outputs(workspace, monkeypatch):
    plan = workspace.prepare_trained_experiment(*TINY)
    inputs = plan.data.evaluation_inputs["test"]
    monkeypatch.setattr(ensemble, "VALUES_PER_CHUNK", 90)

    chunks = list(plan.ensemble.get_source_outputs(inputs, "test inputs").iterate_chunks())

    assert len(chunks) == 10
    assert torch.equal(torch.cat(chunks), plan.ensemble.compute_outputs(inputs[:]))
