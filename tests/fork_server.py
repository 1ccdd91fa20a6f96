"""Run commands in real processes, forked from a server that has done the ten seconds of imports once."""

import atexit
import gc
import json
import os
import signal
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import CommandResult, disable_figures

COMMAND_TIMEOUT_SECONDS = 400


class ForkServer:
    """The client side. The server is this file, run as a script, and exchanges one JSON line per request."""

    def __init__(self):
        self.server = subprocess.Popen(
            [sys.executable, __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def run(self, workspace, *arguments, before="", environment=None, with_figures=False):
        """Run one command. `before` is Python code that its process executes first."""
        (result,) = self.run_together(workspace, [arguments], before, environment, with_figures)
        return result

    def run_together(self, workspace, commands, before="", environment=None, with_figures=False):
        """Run `commands` concurrently, and return a result for each."""
        if environment is None:
            environment = workspace.get_environment()
        requests = []
        for command in commands:
            arguments, output_directory = workspace.build_command(command)
            request = {
                "arguments": arguments,
                "output_directory": str(output_directory),
                "working_directory": str(workspace.directory),
                "before": before,
                "environment": environment,
                "with_figures": with_figures,
            }
            requests.append(request)
        print(json.dumps(requests), file=self.server.stdin, flush=True)
        exit_codes = json.loads(self.server.stdout.readline())

        results = []
        for request, exit_code in zip(requests, exit_codes, strict=True):
            output_directory = Path(request["output_directory"])
            stdout = Path(f"{output_directory}.out").read_text()
            stderr = Path(f"{output_directory}.err").read_text()
            results.append(CommandResult(exit_code, stdout, stderr, output_directory))
        return results

    def stop(self):
        with suppress(ProcessLookupError):
            os.killpg(self.server.pid, signal.SIGKILL)
        self.server.communicate()


def serve_requests():
    """Import the package. Then, for each line of standard input, fork its requests and print their exit codes."""
    import end2_lightning.cli.launch
    import end2_lightning.reporting.run_report
    import end2_lightning.sweeps.report
    import end2_lightning.train
    import end2_lightning.training.trainer  # noqa: F401

    gc.freeze()  # Otherwise each fork would copy and traverse the imported objects when it exits.
    for line in sys.stdin:
        process_ids = []
        for request in json.loads(line):
            process_id = os.fork()
            if process_id == 0:
                run_request(**request)  # This never returns.
            process_ids.append(process_id)
        exit_codes = [wait_for_process(process_id) for process_id in process_ids]
        print(json.dumps(exit_codes), flush=True)


def wait_for_process(process_id):
    """Wait until the child `process_id` exits, and return its exit code."""
    _, wait_status = os.waitpid(process_id, 0)
    return os.waitstatus_to_exitcode(wait_status)


def run_request(arguments, output_directory, working_directory, before, environment, with_figures):
    """Run the command in this forked process, with its output redirected to files, and exit."""
    from end2_lightning.cli.main import main

    if not with_figures:
        disable_figures(pytest.MonkeyPatch())
    stream_paths = [os.devnull, f"{output_directory}.out", f"{output_directory}.err"]
    for descriptor, path in enumerate(stream_paths):
        os.dup2(os.open(path, os.O_RDWR | os.O_CREAT), descriptor)
    os.chdir(working_directory)
    os.environ.clear()
    os.environ.update(environment)
    # A shell makes its background jobs ignore SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.alarm(COMMAND_TIMEOUT_SECONDS)
    sys.argv = ["end2", *arguments]
    # Each process that the command spawns would import the file named by `__main__.__file__`.
    del sys.modules["__main__"].__file__
    exec(before, {})
    exit_without_finalizing(main)


def exit_without_finalizing(main):
    """Run `main` and the exit handlers, and exit. Finalizing the frozen heap is slow, and makes Triton report leaks."""
    status = 0
    try:
        main()
    except SystemExit as system_exit:
        status = system_exit.code or 0
    except BaseException:
        status = traceback.format_exc()
    if isinstance(status, str):
        print(status, file=sys.stderr)
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    serve_requests()
