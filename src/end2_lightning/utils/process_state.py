"""Change process-wide state for the duration of a block, and restore the caller's state afterwards."""

import ctypes
import logging
import os
import platform
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

# The parameter IDs of glibc's `mallopt`.
MALLOC_TRIM_THRESHOLD = -1
MALLOC_MMAP_THRESHOLD = -3
# The value of both parameters, and the mmap threshold for a model with more than `LARGE_OUTPUT_SIZE` outputs.
RETAINED_BYTES = 2**30
LARGE_OUTPUT_RETAINED_BYTES = 2**24
LARGE_OUTPUT_SIZE = 200

LIGHTNING_PACKAGES = ("pytorch_lightning", "lightning_fabric")
#: The prefixes of the environment variables that torch, Lightning, OpenMP and the model libraries set for themselves.
LIBRARY_VARIABLE_PREFIXES = (
    "CUBLAS_",
    "CUDA_",
    "KMP_",
    "LOCAL_RANK",
    "MASTER_",
    "NCCL_",
    "NODE_RANK",
    "PL_",
    "PYTORCH_",
    "TOKENIZERS_",
    "TORCH",
    "TRITON_",
    "WORLD_SIZE",
)

#: Held while process-wide state differs from the caller's: torch's generator, dtype and thread count, the warning
#: filters, Hydra's singletons. Fits in several threads therefore run one at a time. Prediction does not acquire it.
GLOBAL_STATE_LOCK = threading.RLock()


@contextmanager
def use_float32_default() -> Iterator[None]:
    """Set torch's default dtype to float32 inside the block. Network weights and seeded draws depend on it."""
    with GLOBAL_STATE_LOCK, ExitStack() as exit_stack:
        exit_stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        yield


@contextmanager
def configure_torch(thread_count: int | None = None) -> Iterator[None]:
    """Configure torch for training inside the block, and then restore the caller's configuration and random state.

    Args:
        thread_count: The number of intra-op threads. None keeps the current number.
    """
    with (
        use_float32_default(),
        ExitStack() as exit_stack,
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        exit_stack.enter_context(torch.random.fork_rng(devices=[]))
        exit_stack.callback(torch.set_num_threads, torch.get_num_threads())
        exit_stack.callback(torch.set_flush_denormal, _is_flushing_denormals())

        # Arithmetic on denormal floats is many times slower on a CPU.
        torch.set_flush_denormal(True)
        if not thread_count:
            thread_count = torch.get_num_threads()
        torch.set_num_threads(thread_count)
        yield


def _is_flushing_denormals() -> bool:
    """Return the state of `torch.set_flush_denormal`, which has no getter."""
    denormal = torch.tensor(1e-30) * 1e-10  # below the smallest normal float32, about 1.2e-38
    return not bool(denormal)


@contextmanager
def preserve_environment() -> Iterator[None]:
    """Restore the libraries' environment variables, the warning filters and the SIGINT handler after the block."""
    with GLOBAL_STATE_LOCK, warnings.catch_warnings():
        original_variables = _get_library_variables()
        interrupt_handler = signal.getsignal(signal.SIGINT)
        try:
            yield
        finally:
            added_names = _get_library_variables().keys() - original_variables.keys()
            for name in added_names:
                del os.environ[name]
            os.environ.update(original_variables)

            is_main_thread = threading.current_thread() is threading.main_thread()
            if interrupt_handler is not None and is_main_thread:
                signal.signal(signal.SIGINT, interrupt_handler)


def _get_library_variables() -> dict[str, str]:
    """Return the variables to restore. The rest belong to the program, whose other threads may be setting them."""
    variables = {}
    for name, value in os.environ.items():
        if name.startswith(LIBRARY_VARIABLE_PREFIXES):
            variables[name] = value
    return variables


def silence_lightning() -> None:
    """Disable Lightning's info logs and warnings. Call this after importing Lightning, which resets its log levels."""
    for package in LIGHTNING_PACKAGES:
        logging.getLogger(package).setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module=package)

    if not torch.cuda.is_available():
        # Lightning enables this check, and then every optimizer step searches the disk for the absent driver.
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "0"


@contextmanager
def suppress_lightning_logs() -> Iterator[None]:
    """Apply `silence_lightning` inside the block only."""
    with preserve_environment(), ExitStack() as exit_stack:
        for package in LIGHTNING_PACKAGES:
            logger = logging.getLogger(package)
            exit_stack.callback(logger.setLevel, logger.level)
        silence_lightning()
        yield


def retain_freed_memory(output_size: int) -> None:
    """Make glibc's malloc reuse the memory of each step's activations, which avoids page faults.

    This cannot be undone, so only the command line calls it.

    Args:
        output_size: The model's number of outputs. Above `LARGE_OUTPUT_SIZE` large blocks are not retained, as
            freed predictions would fragment the heap by gigabytes.
    """
    libc_name, _ = platform.libc_ver()
    if libc_name != "glibc":
        return

    threshold = RETAINED_BYTES
    if output_size > LARGE_OUTPUT_SIZE:
        threshold = LARGE_OUTPUT_RETAINED_BYTES
    libc = ctypes.CDLL(None)
    libc.mallopt(MALLOC_TRIM_THRESHOLD, RETAINED_BYTES)
    libc.mallopt(MALLOC_MMAP_THRESHOLD, threshold)
