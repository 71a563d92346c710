"""Turns the arguments that name a device into one that moeq can use."""

import sys

import torch

from moeq import _core

Device = str | int | torch.device


def parse_device(device: Device) -> torch.device:
    try:
        device = torch.device(device)
    except RuntimeError:
        raise _core.Error(f"device: found {device!r}, expected cpu or cuda") from None
    if device.type == "cpu":
        return device
    if device.type != "cuda":
        raise _core.Error(f"device: found {device}, expected cpu or cuda")
    if not torch.cuda.is_available():
        raise _core.Error(f"device: found {device}, but PyTorch sees no GPU")
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.device("cuda", index)


def check_device(device: Device) -> torch.device:
    """Also refuses a GPU that the kernels cannot run on."""
    device = parse_device(device)
    if device.type == "cuda":
        _core.gpu_family(device.index)
    return device


def kernels_device(device: torch.device) -> torch.device:
    """For work beside PyTorch's, which runs on more GPUs: the device itself, or else the CPU."""
    try:
        return check_device(device)
    except _core.Error:
        return torch.device("cpu")


def default_device() -> torch.device:
    """For the commands: the GPU if moeq can use it, and otherwise the CPU, saying why."""
    if torch.cuda.is_available():
        try:
            return check_device("cuda")
        except _core.Error as error:
            print(f"moeq: using the CPU: {error}", file=sys.stderr)
    return torch.device("cpu")


def given_or_default(device: Device | None) -> torch.device:
    return default_device() if device is None else check_device(device)


def follow_thread_setting() -> None:
    """OpenMP has a count for each calling thread, which PyTorch sets when that first needs it."""
    torch.get_num_threads()


def wait_for(tensor: torch.Tensor) -> None:
    """The core copies outside PyTorch's streams."""
    if tensor.is_cuda:
        torch.cuda.synchronize(tensor.device)
