"""How the command line parses its arguments, and the one-line errors for invalid ones."""

import json
import re
import shlex
import subprocess
import sys

import pytest
from helpers import TINY, TINY_TABLE, make_loans_table
from omegaconf import OmegaConf

pytestmark = pytest.mark.usefixtures("short_detector_training", "without_figures")


def run_with_import_log(*arguments):
    """Run the command in a subprocess whose standard error lists every imported module."""
    command = [sys.executable, "-X", "importtime", "-m", "end2_lightning", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("command_line", "code", "expected_texts"),
    [
        ("modle=end", "unknown_setting", ["modle", "model?"]),
        ("model=end2_match", "invalid_choice", ["end2_match ", "model=end2_matched?"]),
        ("data=CIFAR10", "invalid_choice", ["data=cifar10?"]),
        ("ensemble.sise=3", "unknown_setting", ["ensemble.sise", "ensemble.size?"]),
        ("epochs=3", "unknown_setting", ["model.epochs or ensemble.epochs"]),
        ("+model.widht=3", "unknown_setting", ["model.widht"]),
        ("net.widht=3", "unknown_setting", ["net.widht", "net.width?"]),
        ("+net.widht=3", "unknown_setting", ["net.widht", "net.width?"]),
        ("+trainer.max_stpes=3", "unknown_setting", ["trainer.max_steps?"]),
        ("+trainer.max_epochs=3", "unsupported_setting", ["model.epochs"]),
        ("trainer.strategy=ddp", "invalid_choice", ["ddp_spawn?"]),
        ("ensemble.size=many", "invalid_value", ["ensemble.size=many", "int"]),
        ("ensemble.size=0", "invalid_value", ["ensemble.size=0", "at least 1"]),
        ("model.lr=nan", "invalid_value", ["model.lr", "above 0"]),
        ("ensemble.loss=brrier", "invalid_choice", ["ensemble.loss=brier?"]),
        (
            "temperature.schedule=torch.optim.lr_scheduler.StepLR",
            "invalid_choice",
            ["annealed, constant"],
        ),
        ("refresh=students", "invalid_choice", ["refresh=student?"]),
        ("net.activation=rellu", "invalid_network", ["net.activation=rellu", "relu"]),
        ("net.batch_norm=no", "invalid_value", ["net.batch_norm=no", "true or false"]),
        (
            "model=end2_proxy model.options.max_precision=abc",
            "invalid_value",
            ["max_precision=abc", "a number"],
        ),
        ("net=convnet", "invalid_network", ["images", "net=mlp"]),
        ("net._target_=nowhere.Net", "import_failed", ["nowhere.Net"]),
        (
            "model=prior_network auxiliary=none",
            "missing_auxiliary_data",
            ["prior_network", "auxiliary=full"],
        ),
        ("auxiliary=file", "missing_setting", ["auxiliary.path"]),
        ("auxiliary=file auxiliary.path=absent.npz", "file_not_found", ["absent.npz"]),
        ("auxiliary.size=20.0", "invalid_value", ["auxiliary.size=20,"]),
        ("recipe=paper data=mnist", "unsupported_recipe", ["recipe=fast"]),
        ("net.batch_norm=true ensemble.batch_size=1", "too_few_rows", ["ensemble.batch_size"]),
        ("seed=1,2", "ambiguous_override", ["-m"]),
        ("data.name=a(b", "invalid_override", ["quote"]),
        ("+experiment=size_ablaton -m", "invalid_choice", ["size_ablation?"]),
        ("+experiment=spiral,comparison -m", "multiple_experiments", ["+experiment", "spiral"]),
        ("model=end,end3 -m", "invalid_choice", ["end3"]),
        ("model.lr=0.1,fast -m", "invalid_value", ["model.lr=fast", "float"]),
        ("model.lr=interval(0,1) -m", "empty_sweep", ["hydra/sweeper=optuna"]),
        ("--modle=end", "unknown_setting", ["model?"]),
        ("trainer.callbacks=[]", "unsupported_setting", ["callbacks group"]),
        ("data.drop=a,b", "ambiguous_override", ["[a,b]"]),
        ("objective=nll", "invalid_objective", ["objective=val_nll?"]),
        ("objective=val_rmse", "invalid_objective", ["val_rmse", "regression"]),
    ],
)
def test_invalid_override_fails_before_training(workspace, command_line, code, expected_texts):
    run = workspace.run_command(*command_line.split())
    message = run.assert_user_error(code)
    for text in expected_texts:
        assert text in message
    assert not list(workspace.directory.rglob("*.safetensors"))


def test_launcher_requires_multirun_flag(workspace):
    run = workspace.run_command(*TINY, "launcher=slurm")
    assert "Add -m" in run.assert_user_error("launcher_requires_sweep")


def test_ineffective_override_warns(workspace):
    run = workspace.run_command(*TINY, "temperature.initial=3", "model.knowledge_weight=2")
    expected_warning = (
        "Warning: temperature.initial=3 has no effect: model=end2_matched uses no temperature.\n"
    )
    assert run.filtered_stderr == expected_warning


def test_cfg_job_rejects_config_that_cannot_run(workspace):
    run = workspace.run_command("--cfg", "job", "recipe=paper", "data=mnist")
    assert "recipe=paper has no settings" in run.assert_user_error("unsupported_recipe")
    assert run.stdout == ""


def test_wandb_agent_arguments_and_environment_are_applied(workspace, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "agent-project")
    monkeypatch.setenv("WANDB_ENTITY", "team")
    run = workspace.run_command(
        "--model=end",
        "--model.lr=1e-05",
        "--model.clip=None",
        "--net.batch_norm=True",
        "--net.sizes=[8, 4]",
        "logger.entity=me",
        "--cfg=job",
    )
    config = OmegaConf.create(run.stdout)
    assert config.model.name == "end"
    assert config.model.lr == 1e-5
    assert config.model.clip is None
    assert config.net.batch_norm is True
    assert config.net.sizes == [8, 4]
    assert config.logger.project == "agent-project"
    assert config.logger.entity == "me"


@pytest.mark.parametrize("flags", [[], ["-m"]])
def test_quoting_suggested_by_error_is_valid(shared_workspace, flags):
    table = make_loans_table(80).rename(columns={"repaid": "paid ${x}", "rooms": "${y}"})
    table.to_csv(shared_workspace.directory / "a,b.csv", index=False)
    command = [*flags, "data=table", "net=mlp", *TINY_TABLE, "model=ensemble"]
    overrides = {
        "data.path": "data.path=a,b.csv",
        "data.target": "data.target=paid ${x}",
        "data.drop": "data.drop=[${y}]",
    }
    # Each attempt fails at one override, and its message ends with the quoted form.
    for _ in range(len(overrides)):
        message = shared_workspace.run_command(*command, *overrides.values()).assert_user_error()
        (suggested_override,) = shlex.split(message.rpartition("it: ")[2])
        key = suggested_override.partition("=")[0]
        overrides[key] = suggested_override

    run = shared_workspace.run_command(*command, *overrides.values())
    assert run.exit_code == 0, run.stderr
    record_path = next(run.directory.rglob("run.json"))
    data_config = json.loads(record_path.read_text())["settings"]["data"]
    assert data_config["target"] == "paid ${x}"
    assert data_config["drop"] == ["${y}"]


def test_help_does_not_import_torch_hydra_or_numpy():
    process = run_with_import_log("-h")
    assert "end2 data=mnist" in process.stdout
    assert "size_ablation, spiral" in process.stdout
    assert not re.search(r"\| +(torch|hydra|numpy)$", process.stderr, re.MULTILINE)


def test_why_does_not_import_torch():
    process = run_with_import_log("why", "model.lr")
    assert process.stdout.startswith("model.lr=")
    assert not re.search(r"\| +torch$", process.stderr, re.MULTILINE)
