"""Resolve the `trainer` config for this machine: the devices, the precision and the thread count of training."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from end2_lightning.cache.keys import ResolvedSpec
from end2_lightning.models.protocols import prefers_bf16
from end2_lightning.utils import limits
from end2_lightning.utils.errors import UserError, create_invalid_choice_error

# A training step with fewer multiplications is faster on one thread.
MIN_MULTITHREAD_MULTIPLICATIONS = 10_000_000
# The compute capability of Ampere.
MIN_BF16_CAPABILITY = (8, 0)
PRECISIONS = ("auto", "32", "32-true", "64-true", "bf16-mixed", "16-mixed")
# The Trainer options that affect the results at most by rounding, and so are excluded from cache keys.
UNKEYED_OPTIONS = (
    "accelerator",
    "devices",
    "strategy",
    "num_nodes",
    "enable_progress_bar",
    "profiler",
    "compile",
)
# The keys of `trainer` that Lightning does not get. `trainer_options` omits them if they are "auto".
ACCELERATION_OPTIONS = ("compile", "cuda_graphs")
# The Trainer options that shorten the epochs or the run. Earlier releases did not adapt the loader to them.
STEP_LIMIT_OPTIONS = ("max_steps", "limit_train_batches", "overfit_batches")
# Substrings of the errors of torch's allocator, the driver, cuBLAS and cuDNN. A DDP worker reports only the message.
OUT_OF_MEMORY_MESSAGES = ("out of memory", "_ALLOC_FAILED", "DEVICE_ALLOCATION_FAILED")

_DEFAULT_OPTIONS = {"accelerator": "cpu", "devices": 1, "strategy": "auto", "precision": "auto"}
# These values have no effect, and so neither enter a cache key nor rule out a CUDA graph.
_NEUTRAL_VALUES = {"accumulate_grad_batches": 1, "profiler": None}
_OPTION_CHOICES = {
    "accelerator": ("auto", "cpu", "cuda", "gpu"),
    # Plain "ddp" would run the entire command again for each device.
    "strategy": ("auto", "ddp_spawn"),
    "precision": PRECISIONS,
}


@dataclass(frozen=True)
class Hardware:
    """The `trainer` config, resolved for this machine.

    Attributes:
        trainer_options: The arguments of Lightning's Trainer.
        device: The device of rank 0.
        process_count: The number of training processes, one per device.
    """

    trainer_options: Mapping[str, Any]
    device: torch.device
    process_count: int

    @classmethod
    def from_config(cls, trainer_config: Mapping[str, Any]) -> Hardware:
        """Validate `trainer_config` against this machine, and choose the devices and the strategy."""
        options: dict[str, Any] = {**_DEFAULT_OPTIONS, **trainer_config}
        options.pop("jobs_per_device", None)  # `gpu_allocation` has applied it.
        for key, default in _NEUTRAL_VALUES.items():
            if key in options and options[key] == default:
                del options[key]
        for key, choices in _OPTION_CHOICES.items():
            if str(options[key]) not in choices:
                raise create_invalid_choice_error(f"trainer.{key}", options[key], choices)

        for key in ACCELERATION_OPTIONS:
            setting = options.pop(key, "auto")
            if isinstance(setting, bool):
                options[key] = setting
            elif setting != "auto":
                raise create_invalid_choice_error(
                    f"trainer.{key}", setting, ("auto", "true", "false")
                )

        on_gpu = options["accelerator"] != "cpu" and torch.cuda.is_available()
        if options["accelerator"] in ("cuda", "gpu") and not on_gpu:
            raise UserError(
                "trainer requires a GPU, and torch finds no CUDA device. Use trainer=cpu.",
                code="invalid_device",
            )

        device_indices = _parse_devices(options["devices"], on_gpu)
        process_count = len(device_indices)
        options["strategy"] = "ddp_spawn" if process_count > 1 else "auto"
        if on_gpu:
            options.update(accelerator="cuda", devices=device_indices)
            device = torch.device("cuda", device_indices[0])
        else:
            options.update(accelerator="cpu", devices=process_count)
            device = torch.device("cpu")
        return cls(options, device, process_count)

    @property
    def scales_loss(self) -> bool:
        """Whether training is in float16, where the optimizer skips each step whose scaled gradient overflows."""
        return self.trainer_options["precision"] == "16-mixed"

    @property
    def gpu_indices(self) -> list[int]:
        """The indices of the training GPUs, or an empty list on a CPU."""
        if self.device.type != "cuda":
            return []
        return self.trainer_options["devices"]

    def check_kernels(self) -> None:
        """Raise `UserError` if torch has no kernels for a training GPU, before a kernel launch fails."""
        for index in self.gpu_indices:
            major, minor = torch.cuda.get_device_capability(index)
            architectures = torch.cuda.get_arch_list()
            if not _has_kernels((major, minor), architectures):
                raise UserError(
                    f"GPU {index} ({torch.cuda.get_device_name(index)}) has compute capability {major}.{minor}, "
                    f"and torch {torch.__version__} has kernels only for {', '.join(architectures)}. "
                    "Install a build of torch for this GPU, or use trainer=cpu.",
                    code="unsupported_device",
                )

    def check_memory(self, required_bytes: float, description: str, hint: str) -> None:
        """Raise `UserError`, with `description` and `hint`, if a training device has less than `required_bytes`."""
        if not self.gpu_indices:
            limits.check_memory(required_bytes, description, hint)
        for index in self.gpu_indices:
            if required_bytes > torch.cuda.get_device_properties(index).total_memory:
                required_gigabytes = required_bytes / 1e9
                raise UserError(
                    f"{description} needs about {required_gigabytes:.1f} GB, more than {_describe_gpu(index)}. {hint}",
                    code="out_of_memory",
                )

    @contextmanager
    def translate_memory_errors(self) -> Iterator[None]:
        """Convert a GPU's out-of-memory error to `UserError`. `check_memory` is approximate, so it can miss one."""
        try:
            yield
        except RuntimeError as error:
            is_out_of_memory = any(text in str(error) for text in OUT_OF_MEMORY_MESSAGES)
            if not self.gpu_indices or not is_out_of_memory:
                raise
            gpu_names = " or ".join(_describe_gpu(index) for index in self.gpu_indices)
            raise UserError(
                f"{gpu_names} ran out of memory. Lower ensemble.batch_size or model.batch_size, choose a smaller net, "
                "or stop other programs on the GPU. The finished models are in the cache.",
                code="out_of_memory",
            ) from error

    @contextmanager
    def configure_kernels(self) -> Iterator[None]:
        """On a GPU, enable TF32 matrix products and deterministic cuDNN kernels, which exact resuming needs.

        `trainer.benchmark=true` selects the fastest kernels instead of the deterministic ones.
        The global flag that Lightning sets for `trainer.deterministic` is restored afterwards.
        """
        cudnn = torch.backends.cudnn
        with ExitStack() as exit_stack:
            if "deterministic" in self.trainer_options:
                exit_stack.callback(
                    torch.use_deterministic_algorithms,
                    torch.are_deterministic_algorithms_enabled(),
                    warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
                )
            exit_stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
            if not self.gpu_indices:
                yield
                return
            exit_stack.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
            # Lightning reads this precision, and torch raises if `allow_tf32` was set to contradict it.
            previous_precision = torch.get_float32_matmul_precision()
            exit_stack.callback(torch.set_float32_matmul_precision, previous_precision)
            cudnn.deterministic = not self.trainer_options.get("benchmark")
            torch.set_float32_matmul_precision("high")
            yield

    def get_numerics(self, network: nn.Module) -> ResolvedSpec:
        """Return the options that affect the trained weights of `network`, for its cache key.

        They include the process count, because batch norm and dropout act on each process's slice of a batch.
        """
        options = {
            key: value for key, value in self.trainer_options.items() if key not in UNKEYED_OPTIONS
        }
        # Only a forced graph can change the results, by freezing the Python state of a user's network.
        if not options.get("cuda_graphs"):
            options.pop("cuda_graphs", None)
        resolved_options = {
            **options,
            "precision": self.choose_precision(network).replace("32-true", "32"),
            "device": self.device.type,
            "processes": self.process_count,
        }
        if any(key in options for key in STEP_LIMIT_OPTIONS):
            resolved_options["step_limit_version"] = 2
        return ResolvedSpec(options, resolved_options)

    def choose_precision(self, network: nn.Module) -> str:
        """Return Lightning's `precision` for `network`.

        "auto" selects bf16 for convolutions and transformers, but only with hardware support. Emulated bf16 is slow.
        """
        if self.trainer_options["precision"] != "auto":
            return str(self.trainer_options["precision"])

        convolutions = [module for module in network.modules() if isinstance(module, nn.Conv2d)]
        has_grouped_convolution = any(convolution.groups > 1 for convolution in convolutions)
        if has_grouped_convolution and not self.gpu_indices:
            return "32-true"  # On a CPU, depthwise convolutions take twice as long in bf16.
        benefits_from_bf16 = bool(convolutions) or prefers_bf16(network)
        if benefits_from_bf16 and self._has_bf16():
            return "bf16-mixed"
        return "32-true"

    def autocast(self, network: nn.Module) -> torch.autocast:
        """Return a `torch.autocast` context that is enabled if `network` trains in bf16."""
        is_mixed_precision = self.choose_precision(network) == "bf16-mixed"
        return torch.autocast(self.device.type, torch.bfloat16, enabled=is_mixed_precision)

    def _has_bf16(self) -> bool:
        if self.device.type != "cuda":
            return torch.cpu._is_avx512_bf16_supported()
        capabilities = [torch.cuda.get_device_capability(index) for index in self.gpu_indices]
        return min(capabilities) >= MIN_BF16_CAPABILITY


def choose_thread_count(multiplication_count: int) -> int | None:
    """Return 1 if a step of `multiplication_count` is faster on one thread, and otherwise None, for no limit."""
    if multiplication_count < MIN_MULTITHREAD_MULTIPLICATIONS:
        return 1
    return None


def _has_kernels(capability: tuple[int, int], architectures: list[str]) -> bool:
    """Return whether a GPU of compute `capability` can run code that was compiled for any of `architectures`.

    `sm_86` runs on capabilities 8.6 to 8.9. The driver can compile `compute_86` for any capability from 8.6.
    """
    targets = re.findall(r"(sm|compute)_(\d+)", " ".join(architectures))
    if not targets:
        return True  # A ROCm build has no such names.
    for code_type, version in targets:
        major, minor = divmod(int(version), 10)
        is_compatible_family = code_type == "compute" or major == capability[0]
        if is_compatible_family and (major, minor) <= capability:
            return True
    return False


def _describe_gpu(index: int) -> str:
    properties = torch.cuda.get_device_properties(index)
    return f"GPU {index} ({properties.name}, {properties.total_memory / 1e9:.1f} GB)"


def _parse_devices(devices: object, on_gpu: bool) -> list[int]:
    """Convert `trainer.devices`, which is "auto", -1, a count or a list, to a list of device indices."""
    if devices in ("auto", -1):
        devices = torch.cuda.device_count() if on_gpu else 1

    indices: list[Any] = []
    if isinstance(devices, int):
        indices = list(range(devices))
    elif isinstance(devices, list):
        indices = devices
    if not indices or not all(isinstance(index, int) for index in indices):
        raise UserError(
            f"trainer.devices={devices} is not valid; expected a count, or a list of GPU indices such as [0,1].",
            code="invalid_value",
        )

    if on_gpu:
        gpu_count = torch.cuda.device_count()
        if min(indices) < 0 or max(indices) >= gpu_count:
            raise UserError(
                f"trainer.devices={devices} needs more than the {gpu_count} GPUs of this machine. Use {gpu_count}.",
                code="invalid_device",
            )
    return indices
