"""`end2` and `python -m end2_lightning`. Each command imports its dependencies only when it runs."""

import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from end2_lightning.hydra_app import list_group_choices
from end2_lightning.utils import diagnostics
from end2_lightning.utils.errors import UserError, exit_on_user_error, find_closest_match
from end2_lightning.utils.extras import require_packages
from end2_lightning.utils.version import __version__

HELP = """\
end2: distil a deep ensemble into one network that keeps its uncertainty.

Usage
  end2 [KEY=VALUE ...]                        one run, into outputs/
  end2 +experiment=NAME -m [KEY=VALUE ...]    a study, into multirun/
  end2 -m KEY=A,B ...                         a custom sweep
  end2 predict run=DIR input=FILE output=FILE.csv
                                              run may also be an exported .onnx file
  end2 evaluate run=DIR input=FILE [ood=FILE] output=DIR
                                              the verdict on a saved model, from new labelled rows
  end2 compare run=NEW baseline=OLD input=FILE output=DIR
                                              both models on the same labelled rows; exits with 1 if NEW is worse
  end2 calibrate run=DIR output=DIR [decision.KEY=VALUE ...] [calibration.KEY=VALUE ...]
                                              the same weights with another error limit, costs or coverage
  end2 export run=DIR output=FILE.onnx        or .pt2. With inputs=columns it takes a table's raw columns;
                                              with quantize=int8 input=ROWS it is smaller
  end2 serve run=PATH [port=8000] [host=127.0.0.1]
                                              predict over HTTP, from a run directory or an .onnx file
  end2 cache [prune=KIND] [older_than=DAYS]   list the cache, or prune it
  end2 report run=DIR                         rebuild a run's or a sweep's tables and figures
  end2 dashboard logger.entity=TEAM           add a dashboard of the logged runs to a W&B project
  end2 why KEY [KEY=VALUE ...]                where a key's value comes from

Examples
  end2                                        100 members on the spiral, and their student
  end2 data=table data.path=loans.csv data.target=repaid
  end2 data=images data.path=photos
  end2 data=mnist ensemble.size=10
  end2 model=end2 temperature=annealed temperature.initial=3 repeats=5
  end2 +experiment=size_ablation -m launcher=joblib logger=wandb

Choices
{choices}

Common keys
  ensemble.size  ensemble.epochs  ensemble.seed  model.epochs  model.lr  model.knowledge_weight
  auxiliary.size  repeats  seed  control  refresh=student|all  paths.data  paths.cache  hydra.run.dir
  data.task=regression  data.test  data.ood  ensemble.outputs  calibration.coverage  gate.<metric>

`end2 --cfg job` prints every key with its value. `end2 --hydra-help` lists Hydra's own flags.
"""
#: The config groups whose choices the help lists.
HELP_GROUPS = (
    "model",
    "data",
    "teacher",
    "net",
    "recipe",
    "temperature",
    "auxiliary",
    "trainer",
    "callbacks",
    "logger",
    "debug",
    "launcher",
    "+experiment",
)
#: The shell's exit code for SIGINT.
INTERRUPTED_EXIT_CODE = 130
#: The exit code of any error in `end2 compare`, whose code 1 means that the new model is worse.
COMPARE_FAILURE_EXIT_CODE = 2
COMMANDS = (
    "predict",
    "evaluate",
    "compare",
    "calibrate",
    "export",
    "serve",
    "report",
    "cache",
    "dashboard",
    "why",
)
#: The commands that the serving distribution supports.
SERVING_COMMANDS = ("predict", "serve")
#: Every other command requires these packages, which only the full distribution installs.
TRAINING_PACKAGES = ("torch", "hydra")


def main() -> None:
    """Run the command in `sys.argv`. A `UserError` or Ctrl-C exits with a one-line message."""
    # Corrupt EXIF data and large images are handled when decoding.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    try:
        with (
            _reserve_exit_code_one(sys.argv[1:]),
            exit_on_user_error(),
            diagnostics.print_findings(),
        ):
            _dispatch_command(sys.argv[1:])
    except KeyboardInterrupt:
        print(_format_interruption(sys.argv[1:]), file=sys.stderr)
        sys.exit(INTERRUPTED_EXIT_CODE)


@contextmanager
def _reserve_exit_code_one(arguments: list[str]) -> Iterator[None]:
    """If `arguments` run `end2 compare`, print any error in the block, and exit with `COMPARE_FAILURE_EXIT_CODE`."""
    if arguments[:1] != ["compare"]:
        yield
        return
    try:
        yield
    except SystemExit as system_exit:
        if not isinstance(system_exit.code, str):
            raise
        print(system_exit.code, file=sys.stderr)
        raise SystemExit(COMPARE_FAILURE_EXIT_CODE) from system_exit.__cause__
    except Exception as error:
        traceback.print_exc()
        raise SystemExit(COMPARE_FAILURE_EXIT_CODE) from error


def _format_interruption(arguments: list[str]) -> str:
    if arguments[:1] == ["serve"]:
        return "Stopped."
    has_refresh = any(argument.startswith("refresh=") for argument in arguments)
    command = "The same command, without refresh," if has_refresh else "The same command"
    return f"Stopped. {command} resumes from the cache."


def _dispatch_command(arguments: list[str]) -> None:
    command = arguments[0] if arguments else ""
    if "-h" in arguments or "--help" in arguments:
        print(_format_help())
    elif "--version" in arguments:
        print(f"end2-lightning {__version__}")
    elif command == "why":
        require_packages("`end2 why`", *TRAINING_PACKAGES)
        from end2_lightning.cli.why import explain_key

        explain_key(arguments[1:])
    elif command in COMMANDS:
        if command not in SERVING_COMMANDS:
            require_packages(f"`end2 {command}`", *TRAINING_PACKAGES)
        from end2_lightning.cli.commands import COMMAND_FUNCTIONS

        COMMAND_FUNCTIONS[command](arguments[1:])
    elif command.isidentifier():
        suggestion = find_closest_match(command, COMMANDS)
        raise UserError(
            f"{command} is not a command. Did you mean {suggestion}? Overrides have the form KEY=VALUE.",
            code="unknown_command",
        )
    else:
        require_packages("Training", *TRAINING_PACKAGES)
        from end2_lightning.cli.launch import launch_jobs

        launch_jobs(arguments)


def _format_help() -> str:
    lines = []
    for group in HELP_GROUPS:
        choices = ", ".join(list_group_choices(group))
        lines.append(f"  {group:<13}{choices}")
    return HELP.format(choices="\n".join(lines))
