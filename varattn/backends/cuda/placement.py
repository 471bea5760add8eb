"""Where torch keeps a tensor. All else that the launcher knows of the GPU comes from its driver."""

import torch
from torch import Tensor


def on_nvidia(x: Tensor) -> bool:
    return x.is_cuda and not torch.version.hip


def device_index(x: Tensor) -> int:
    return x.get_device()


def current_stream(index: int) -> int:
    """torch.cuda.current_stream(index).cuda_stream, without building the object."""
    return torch._C._cuda_getCurrentRawStream(index)
