"""Simulated GPUs, on which the real `trainer=gpu` code runs with CPU arithmetic.

Each storage is tagged with its simulated device, which its tensors report. Torch's rules for mixing devices are
enforced, and allocations, uploads and synchronizations are recorded. Spawned processes do not inherit the simulation.
"""

import contextlib
import os
import sys
import uuid
import weakref
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch
from pytorch_lightning.loops.training_epoch_loop import _TrainingEpochLoop
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

HOST = torch.device("cpu")
# These functions read only the shape or the type of their second tensor.
DEVICE_AGNOSTIC_FUNCTIONS = {
    "expand_as",
    "view_as",
    "reshape_as",
    "_has_compatible_shallow_copy_type",
    "_parse_to",
    "__set__",
}
# These methods convert a tensor to a Python value, which synchronizes the device.
VALUE_READERS = {
    "item",
    "tolist",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "__format__",
    "__repr__",
}
# These functions copy existing values into a new tensor, which may be an upload.
VALUE_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}
# An operator synchronizes if its output's shape or a Python value depends on the data, or if it checks an error code.
SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
SYNCHRONIZING_OPERATORS = {"_linalg_check_errors"}
INDEXING_OPERATORS = {"index", "index_put", "index_put_", "_index_put_impl_"}
# The CPU kernels of these functions read values to validate them, but their CUDA kernels do not.
CPU_ONLY_VALIDATORS = {"one_hot"}


@dataclass(frozen=True)
class Event:
    """An upload, or a synchronization of the host with the device.

    Attributes:
        location: The "module:line" that caused it.
        is_in_step: Whether it happened during a training step.
        step_index: The number of completed training steps.
        shape: The shape of an uploaded tensor.
        dtype: The dtype of an uploaded tensor.
    """

    location: str
    is_in_step: bool
    step_index: int
    shape: tuple = ()
    dtype: torch.dtype | None = None


def _is_plain_tensor(value):
    return type(value) in (Tensor, nn.Parameter)


def _collect_tensors(values):
    """Return the plain tensors among `values`, including those in nested lists and tuples."""
    tensors = []
    for value in values:
        if _is_plain_tensor(value):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += _collect_tensors(value)
    return tensors


def _get_device(tensor):
    return getattr(tensor.untyped_storage(), "simulated_device", HOST)


def _is_internal_frame(frame):
    module_name = frame.f_globals.get("__name__", "")
    return frame.f_code.co_filename == __file__ or module_name.startswith("torch.")


def _get_caller_location():
    """Return the innermost "module:line" on the call stack that is outside this file and torch."""
    frame = sys._getframe()
    while _is_internal_frame(frame):
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}:{frame.f_lineno}"


def _create_device_error(name, devices):
    return RuntimeError(
        f"Expected all tensors to be on the same device, but {name} got {sorted(map(str, devices))}"
    )


def _do_nothing(*_args, **_kwargs):
    pass


class FakeGpu(TorchFunctionMode):
    """A context in which the machine has `count` GPUs. CUDA_VISIBLE_DEVICES applies to them.

    Attributes:
        allocated_bytes: The size of the live storages on all GPUs.
        peak_bytes: The maximum of `allocated_bytes`.
        step_count: The number of completed training steps. A step includes fetching its batch.
        uploads: An `Event` for each copy from the host to a GPU.
        synchronizations: An `Event` for each time that the host would wait for a GPU.
        used_indices: The indices of the GPUs on which memory was allocated.
    """

    def __init__(self, count=1, total_bytes=2**34, capability=(9, 0), name="Fake GPU"):
        super().__init__()
        self.total_bytes = total_bytes
        self.capability = capability
        self.name = name
        self.allocated_bytes = 0
        self.peak_bytes = 0
        self.step_count = 0
        self.uploads = []
        self.synchronizations = []
        self.used_indices = set()
        self._uuids = [uuid.uuid4() for _ in range(count)]
        self._current_index = 0
        self._is_in_step = False

    @property
    def step_synchronizations(self):
        """The locations of the synchronizations during training steps."""
        return {event.location for event in self.synchronizations if event.is_in_step}

    def __enter__(self):
        self._patches = contextlib.ExitStack()
        for target, attributes in self._build_patches().items():
            self._patches.enter_context(mock.patch.multiple(target, create=True, **attributes))
        return super().__enter__()

    def __exit__(self, *exception_info):
        super().__exit__(*exception_info)
        self._patches.close()

    # The patched device queries of torch and Lightning.

    def _build_patches(self):
        """Return the replacement attributes of each patched module or class."""
        gpu = self
        original_autocast_init = torch.autocast.__init__
        original_advance = _TrainingEpochLoop.advance
        original_group_tensors = torch._C._group_tensors_by_device_and_dtype

        def initialize_autocast(context, device_type, *args, **kwargs):
            if device_type == "cuda":
                device_type = "cpu"
            original_autocast_init(context, device_type, *args, **kwargs)

        def run_step(loop, *args):
            gpu._is_in_step = True
            try:
                original_advance(loop, *args)
                gpu.step_count += 1
            finally:
                gpu._is_in_step = False

        def group_tensors(*args):
            groups = {}
            for (_, dtype), group in original_group_tensors(*args).items():
                tensor_lists = group[0]
                groups[tensor_lists[0][0].device, dtype] = group
            return groups

        class Generator(torch.Generator):
            def __new__(cls, device="cpu"):
                generator = super().__new__(cls)
                generator.simulated_device = gpu._resolve_device(device)
                return generator

            def __init__(self, device="cpu"):
                pass

        cuda_patches = self._build_cuda_patches()
        return {
            torch: {"Generator": Generator},
            torch.cuda: cuda_patches,
            torch.accelerator: {
                "current_accelerator": _do_nothing,
                "is_available": cuda_patches["is_available"],
            },
            torch.autocast: {"__init__": initialize_autocast},
            torch._C: {
                "_group_tensors_by_device_and_dtype": group_tensors,
                "_cuda_clearCublasWorkspaces": _do_nothing,
            },
            _TrainingEpochLoop: {"advance": run_step},
        }

    def _build_cuda_patches(self):
        return {
            "is_available": lambda: bool(self._get_visible_uuids()),
            "device_count": lambda: len(self._get_visible_uuids()),
            "current_device": lambda: self._current_index,
            "set_device": self._set_device,
            "get_device_properties": self._get_properties,
            "get_device_capability": lambda device=None: self.capability,
            "get_device_name": lambda device=None: self.name,
            "get_arch_list": lambda: ["sm_75", "sm_80", "sm_90", "sm_100", "compute_100"],
            "is_bf16_supported": lambda including_emulation=True: (
                including_emulation or self.capability >= (8, 0)
            ),
            "synchronize": lambda device=None: self._record_synchronization(),
            "get_rng_state_all": list,
            "set_rng_state_all": _do_nothing,
            "max_memory_reserved": lambda device=None: self.peak_bytes,
            "empty_cache": _do_nothing,
            "is_current_stream_capturing": _do_nothing,
        }

    def _get_visible_uuids(self):
        visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible_devices is None:
            return self._uuids
        return [self._uuids[int(index)] for index in visible_devices.split(",") if index]

    def _set_device(self, device):
        self._current_index = self._resolve_device(device).index

    def _get_properties(self, device=None):
        gpu_uuid = self._get_visible_uuids()[self._resolve_device(device).index]
        major, minor = self.capability
        return SimpleNamespace(
            name=self.name, uuid=gpu_uuid, total_memory=self.total_bytes, major=major, minor=minor
        )

    def _resolve_device(self, device):
        """Convert any device argument to a `torch.device`, with an explicit index if it is a GPU."""
        if device is None or isinstance(device, int):
            device = torch.device("cuda", device)
        device = torch.device(device)
        if device.type != "cuda":
            return device
        index = self._current_index if device.index is None else device.index
        if index >= len(self._get_visible_uuids()):
            raise RuntimeError("CUDA error: invalid device ordinal")
        return torch.device("cuda", index)

    # Accounting.

    def _record_synchronization(self):
        self.synchronizations.append(
            Event(_get_caller_location(), self._is_in_step, self.step_count)
        )

    def _record_copy(self, tensor, source, target, non_blocking=False):
        """Record a copy between the host and a GPU. Only a non-blocking upload from pinned memory is asynchronous."""
        if source == HOST and target != HOST:
            event = Event(
                _get_caller_location(),
                self._is_in_step,
                self.step_count,
                tuple(tensor.shape),
                tensor.dtype,
            )
            self.uploads.append(event)
            is_pinned = hasattr(tensor.untyped_storage(), "simulated_pinned")
            if not (non_blocking and is_pinned):
                self._record_synchronization()
        elif source != HOST and target == HOST:
            self._record_synchronization()

    def _assign_device(self, result, device, inputs=()):
        """Allocate on `device` each storage in `result` that is untagged and not one of `inputs`. Return `result`."""
        if device.type != "cuda":
            return result
        for tensor in _collect_tensors([result]):
            storage = tensor.untyped_storage()
            if hasattr(storage, "simulated_device"):
                continue
            if all(storage is not input_tensor.untyped_storage() for input_tensor in inputs):
                self._allocate_storage(storage, device)
        return result

    def _allocate_storage(self, storage, device):
        byte_count = storage.nbytes()
        if self.allocated_bytes + byte_count > self.total_bytes:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {byte_count} bytes."
            )
        storage.simulated_device = device
        self.allocated_bytes += byte_count
        self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)
        self.used_indices.add(device.index)
        finalizer = weakref.finalize(storage, self._release_bytes, byte_count)
        finalizer.atexit = False

    def _release_bytes(self, byte_count):
        self.allocated_bytes -= byte_count

    # The interception of every torch function.

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if kwargs is None:
            kwargs = {}
        name = getattr(function, "__name__", "")
        if name == "__get__":
            return self._get_attribute(function, args[0])
        has_tensor_subclass = any(tensor_type is not Tensor for tensor_type in types)
        if name in DEVICE_AGNOSTIC_FUNCTIONS or has_tensor_subclass:
            return function(*args, **kwargs)

        tensors = _collect_tensors([*args, *kwargs.values()])
        if name in ("to", "cpu", "cuda", "type_as") and tensors:
            return self._move_tensor(name, *args, **kwargs)
        if name == "pin_memory":
            return self._pin_tensor(args[0])
        if kwargs.get("device") is not None or (name == "new_tensor" and tensors):
            return self._create_tensor(function, name, args, kwargs)
        devices = {_get_device(tensor) for tensor in tensors}
        if devices <= {HOST}:
            self._check_generator(name, HOST, kwargs)
            return function(*args, **kwargs)
        return self._call_on_gpu(function, name, args, kwargs, tensors, devices)

    def _get_attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        value = getter(tensor)
        if name not in ("device", "is_cpu", "is_cuda", "grad") or not _is_plain_tensor(tensor):
            return value
        device = _get_device(tensor)
        if device == HOST:
            return value
        if name == "grad":
            return self._assign_device(value, device)
        return {"device": device, "is_cpu": False, "is_cuda": True}[name]

    def _move_tensor(self, name, tensor, *args, copy=False, **kwargs):
        if name == "cuda":
            requested_device = args[0] if args else kwargs.pop("device", None)
            args = (self._resolve_device(requested_device),)
        elif name == "cpu":
            args = (HOST,)
        device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor) and device == HOST:
            device = _get_device(args[0])
        if memory_format is None:
            memory_format = torch.preserve_format

        source = _get_device(tensor)
        target = source if device is None else self._resolve_device(device)
        real_device = None if device is None or target.type == "cuda" else target
        result = tensor.to(
            device=real_device,
            dtype=dtype,
            copy=copy or source != target,
            memory_format=memory_format,
        )
        self._record_copy(tensor, source, target, non_blocking)
        return self._assign_device(result, target)

    def _pin_tensor(self, tensor):
        if _get_device(tensor) != HOST:
            raise RuntimeError("only dense CPU tensors can be pinned")
        pinned = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
        pinned.copy_(tensor)
        pinned.untyped_storage().simulated_pinned = True
        return pinned

    def _create_tensor(self, function, name, args, kwargs):
        requested_device = kwargs.get("device")
        target = (
            _get_device(args[0])
            if requested_device is None
            else self._resolve_device(requested_device)
        )
        self._check_generator(name, target, kwargs)
        if target.type == "cuda":
            kwargs = kwargs | {"device": HOST}
        result = function(*args, **kwargs)

        if name in VALUE_CONSTRUCTORS:
            values_index = 1 if name == "new_tensor" else 0
            source = HOST
            if args and _is_plain_tensor(args[values_index]):
                source = _get_device(args[values_index])
            self._record_copy(result, source, target)
            if source != target:
                result = result.clone()
        return self._assign_device(result, target)

    def _check_generator(self, name, device, kwargs):
        generator = kwargs.get("generator")
        if generator is None:
            return
        generator_device = getattr(generator, "simulated_device", HOST)
        if generator_device != device:
            raise _create_device_error(f"the generator of {name}", {generator_device, device})

    def _call_on_gpu(self, function, name, args, kwargs, tensors, devices):
        """Call `function`, at least one of whose `tensors` is on a GPU."""
        if name in ("numpy", "__array__"):
            raise TypeError(
                "can't convert a cuda tensor to numpy. Use Tensor.cpu() to copy it to host memory first."
            )
        if name in VALUE_READERS:
            self._record_synchronization()
            return function(*args, **kwargs)
        if name == "copy_":
            if len(tensors) == 2:
                destination, source = tensors
                non_blocking = kwargs.get("non_blocking", len(args) > 2 and args[2])
                self._record_copy(
                    source, _get_device(source), _get_device(destination), non_blocking
                )
            return function(*args, **kwargs)

        device, *other_gpus = devices - {HOST}
        if name in ("__getitem__", "__setitem__"):
            self._check_indexing(name, devices, *args)
        elif other_gpus or not _are_host_tensors_allowed(name, tensors):
            raise _create_device_error(name, devices)
        self._check_generator(name, device, kwargs)
        with contextlib.nullcontext() if name in CPU_ONLY_VALIDATORS else _OperatorTracker(self):
            return self._assign_device(function(*args, **kwargs), device, tensors)

    def _check_indexing(self, name, devices, tensor, index, value=None):
        """Record the upload of host indices and values. Raise if an index is on a GPU other than that of `tensor`."""
        device = _get_device(tensor)
        axis_indices = index if isinstance(index, tuple) else [index]
        for axis_index in axis_indices:
            if isinstance(axis_index, Tensor) and _get_device(axis_index) != HOST:
                if _get_device(axis_index) != device:
                    raise _create_device_error(name, devices)
            elif isinstance(axis_index, list) or getattr(axis_index, "ndim", 0):
                self._record_copy(torch.as_tensor(axis_index), HOST, device)
        if isinstance(value, Tensor) and (value.ndim or device == HOST):
            self._record_copy(value, _get_device(value), device)


def _are_host_tensors_allowed(name, tensors):
    """Return whether each host tensor among `tensors` is a scalar that the function `name` only reads."""
    is_in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    for tensor in tensors:
        if _get_device(tensor) != HOST:
            continue
        is_modified = is_in_place and tensor is tensors[0]
        if tensor.ndim > 0 or is_modified or name in ("cat", "stack"):
            return False
    return True


class _OperatorTracker(TorchDispatchMode):
    """Records the allocations and synchronizations of the operators within a call, including a backward pass."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if kwargs is None:
            kwargs = {}
        tensors = _collect_tensors(args)
        result = operator(*args, **kwargs)
        gpu_devices = [device for device in map(_get_device, tensors) if device is not HOST]
        if not gpu_devices:
            return result

        name = operator.overloadpacket.__name__
        if name in INDEXING_OPERATORS:
            is_synchronizing = any(index.dtype == torch.bool for index in _collect_tensors(args[1]))
        else:
            has_synchronizing_tag = not SYNCHRONIZING_TAGS.isdisjoint(operator.tags)
            is_synchronizing = name in SYNCHRONIZING_OPERATORS or has_synchronizing_tag
        if is_synchronizing:
            self.gpu._record_synchronization()
        return self.gpu._assign_device(result, gpu_devices[0], tensors)
