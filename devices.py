"""The device and its fast path: precision, torch.compile and CUDA graphs."""

import ctypes
import gc
import os
import platform
import sys

import torch
from torch import Tensor, nn

from backbones import Stage
from errors import UserError
from federated import Client, State, Step
from settings import Settings


def pick_device(s: Settings) -> torch.device:
    """Choose the device, and set torch up for it. Under torchrun each rank takes its own GPU."""
    if s.threads:
        torch.set_num_threads(s.threads)
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    kinds = [kind for kind in available if available[kind]]
    kind, _, index = (kinds[0] if s.device == "auto" else s.device).partition(":")
    if kind not in kinds or not (index or "0").isdigit():
        raise UserError(f"--device {s.device} is not available here. Choose from: {', '.join(kinds)}.")
    if kind != "cuda":
        if kind == "mps" and s.precision == "bf16":
            raise UserError("--precision bf16 is for CUDA and CPU. Drop the flag on MPS.")
        if kind == "cpu":
            keep_freed_memory()
        return torch.device(kind)
    device = torch.device("cuda", int(index or os.environ.get("LOCAL_RANK", "0")))
    if device.index >= torch.cuda.device_count():
        raise UserError(
            f"there is no {device}: this machine has {torch.cuda.device_count()} GPUs, and each rank needs one"
        )
    torch.cuda.set_device(device)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = s.precision != "fp32"
    return device


def keep_freed_memory() -> None:
    """glibc hands each large block back to the system when it is freed, so a CPU step would fault all its
    activations in anew. Other C libraries are left alone."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max, libc = -1, -4, ctypes.CDLL(None)
        libc.mallopt(m_mmap_max, 0)
        libc.mallopt(m_trim_threshold, 2**31 - 1)


def uses_bf16(s: Settings, device: torch.device) -> bool:
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return s.precision == "bf16" or (s.precision == "auto" and native)


def compile_stages(module: nn.Module, backend: str = "inductor") -> None:
    """Compile the backbone's stages, where the time goes. What a method does between them stays plain Python."""
    import torch._dynamo
    import torch._functorch.config

    torch._dynamo.config.recompile_limit = 64  # all stages share one `forward`, in several modes and batch sizes
    torch._functorch.config.donated_buffer = False  # DACS goes back through f_G(x') twice
    for stage in module.modules():
        if isinstance(stage, Stage):
            stage.compile(backend=backend, dynamic=False)


class GraphedStep:
    """A client's whole step, optimisers included, as one CUDA graph. The first steps run as usual, to warm up."""

    def __init__(self, step: Step, warmup: int = 3) -> None:
        self.step, self.warmup, self.stream = step, warmup, torch.cuda.Stream()
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, x: Tensor, y: Tensor) -> State:
        if self.warmup:
            self.warmup -= 1
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                losses = self.step(x, y)
            torch.cuda.current_stream().wait_stream(self.stream)
            return losses
        if self.graph is None:
            self.x, self.y, self.graph = x.clone(), y.clone(), torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
                self.losses = self.step(self.x, self.y)
        self.x.copy_(x)
        self.y.copy_(y)
        self.graph.replay()
        return self.losses


def fast_step(client: Client) -> Step:
    if not client.settings.compile:
        return client.step
    gc.collect()  # a compiled stage refers to itself, so earlier clients' models would linger on the device
    compile_stages(client)
    return GraphedStep(client.step) if client.fixed_step and next(client.parameters()).is_cuda else client.step


def peak_memory_gb(device: torch.device) -> float | None:
    """Of the GPU if there is one, and otherwise of this process. None where the system does not say."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    try:
        import resource
    except ImportError:
        return None
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
