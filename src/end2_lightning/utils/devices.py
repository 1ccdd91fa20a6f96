"""Transfer tensors to a device without blocking the host."""

import torch
from torch import Tensor

CPU = torch.device("cpu")


def move_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`.

    A copy to a GPU goes through pinned memory, as `tensor.to(device)` would block until the GPU's queue is empty.
    """
    if tensor.is_cpu and device.type == "cuda":
        pinned = tensor.contiguous().pin_memory()
        return pinned.to(device, non_blocking=True)
    return tensor.to(device)
