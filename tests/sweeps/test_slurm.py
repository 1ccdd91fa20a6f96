"""A sweep on a real single-node Slurm cluster, started in a temporary directory and a private network namespace."""

import ctypes
import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpers import Workspace
from job_hooks import wait_until
from sweep_helpers import SWEEP, assert_failures_reported, assert_same_results, install_hooks

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("without_figures")]

CLONE_NEWNET = 0x40000000
SLURM_CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
AuthInfo=socket={directory}/munge.socket,cred_expire=10
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
KillWait=3
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=64000
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def run_slurm_command(*arguments):
    """Run one of Slurm's commands, and return its standard output."""
    process = subprocess.run(arguments, capture_output=True, text=True, check=True)
    return process.stdout.strip()


def start_daemon(stack, log_directory, *arguments):
    """Start a daemon, which is terminated when `stack` exits."""
    log_path = log_directory / f"{arguments[0]}.log"
    log_file = stack.enter_context(log_path.open("w"))
    daemon = subprocess.Popen(arguments, stdout=log_file, stderr=log_file)
    stack.callback(daemon.wait)
    stack.callback(daemon.terminate)


def write_cluster_files(directory):
    directory.chmod(0o755)
    (directory / "state").mkdir()
    (directory / "spool").mkdir()
    key_path = directory / "munge.key"
    key_path.touch(0o600)
    key_path.write_bytes(os.urandom(128))
    hostname = socket.gethostname().partition(".")[0]
    (directory / "slurm.conf").write_text(SLURM_CONFIG.format(host=hostname, directory=directory))


@pytest.fixture
def private_network():
    """Restrict the processes that this thread starts to loopback. Otherwise srun would listen on every address."""
    libc = ctypes.CDLL(None)
    with Path("/proc/thread-self/ns/net").open("rb") as original_namespace:
        if libc.unshare(CLONE_NEWNET):
            pytest.skip("only root can create a network namespace")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            # Slurm resolves no address on a machine that has only 127.0.0.1.
            subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
            yield
        finally:
            assert libc.setns(original_namespace.fileno(), CLONE_NEWNET) == 0


@pytest.fixture
def slurm_cluster(private_network, monkeypatch):
    """Run munge and Slurm's daemons for the duration of the test."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_cluster_files(directory)
        for name in list(os.environ):
            if name.startswith(("SLURM", "SBATCH")):
                monkeypatch.delenv(name)
        monkeypatch.setenv("SLURM_CONF", str(directory / "slurm.conf"))

        munge_socket = directory / "munge.socket"
        file_options = [
            f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "seed")
        ]
        start_daemon(
            stack, directory, "munged", "--foreground", f"--socket={munge_socket}", *file_options
        )
        wait_until(munge_socket.exists, timeout_seconds=20)
        start_daemon(stack, directory, "slurmctld", "-D")
        start_daemon(stack, directory, "slurmd", "-D")
        wait_until(
            lambda: run_slurm_command("sinfo", "--noheader", "--format=%t") == "idle",
            timeout_seconds=60,
        )

        stack.callback(wait_until, lambda: not run_slurm_command("squeue", "--noheader"))
        stack.callback(run_slurm_command, "scancel", "--partition=all")
        yield


@pytest.mark.usefixtures("slurm_cluster")
def test_slurm_resumes_requeued_job_and_reports_cancelled_jobs(workspace):
    gpu_run = workspace.run_command(*SWEEP, "launcher=slurm")
    assert "trainer=cpu" in gpu_run.assert_user_error()  # this cluster has no GPU

    hooks = install_hooks(workspace, Pause=[0, 1])
    overrides = ["ensemble.size=2,51,53,3", "launcher=slurm", "trainer=cpu", *hooks]
    process, sweep_directory = workspace.start_subprocess(*SWEEP, *overrides)

    def wait_for_pause(job_index, epoch):
        """Wait until the job has paused before `epoch`, and return its Slurm job ID."""
        path = workspace.directory / f"paused-{job_index}-{epoch}"
        wait_until(lambda: process.poll() is not None or (path.exists() and path.read_text()))
        assert process.poll() is None, process.communicate()
        return path.read_text()

    try:
        cancelled_id = wait_for_pause(0, epoch=1)
        preempted_id = wait_for_pause(1, epoch=1)
        pending_id = cancelled_id.replace("_0", "_3")  # the node runs two jobs at a time
        run_slurm_command("scancel", pending_id)
        run_slurm_command("scancel", cancelled_id)

        run_slurm_command("scancel", "--signal=TERM", preempted_id)
        log_path = sweep_directory / ".submitit" / preempted_id / f"{preempted_id}_0_log.err"
        wait_until(lambda: "Bypassing signal SIGTERM" in log_path.read_text())
        (workspace.directory / "paused-1-1").unlink()
        wait_for_pause(1, epoch=2)
        run_slurm_command("scancel", "--signal=USR2", preempted_id)
    except BaseException:
        process.kill()
        raise
    run = Workspace.wait_for_subprocess(process, sweep_directory)

    assert_failures_reported(
        run,
        "Job 0 (ensemble.size=2): It was cancelled or killed",
        "Job 3 (ensemble.size=3): It left no log",
    )
    assert "Restarts=1" in run_slurm_command("scontrol", "show", "job", preempted_id)
    assert (
        "Resuming 2 students after epoch 2 of 3" in (sweep_directory / "1" / "job.log").read_text()
    )
    sequential_run = workspace.run_command(*SWEEP, "paths.cache=sequential")
    assert_same_results(run, sequential_run)
