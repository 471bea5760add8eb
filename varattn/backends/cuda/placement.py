"""Where torch keeps a tensor. All else that the launcher knows of the GPU comes from its driver."""

import torch
from torch import Tensor

from varattn import internals


def on_nvidia(x: Tensor) -> bool:
    return x.is_cuda and not torch.version.hip


def device_index(x: Tensor) -> int:
    return x.get_device()


def card_name(x: Tensor) -> str:
    return torch.cuda.get_device_name(x.device)


current_stream = internals.current_stream
