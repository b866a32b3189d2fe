"""The device and its fast path: precision, torch.compile and CUDA graphs."""

import contextlib
import ctypes
import functools
import gc
import os
import platform
import sys
import weakref
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.backends import cuda, cudnn, mkldnn
from torch.backends.cudnn import rnn

from federated import Client, State, Step
from fedstyle.errors import UserError
from fedstyle.methods.registry import METHODS
from fedstyle.settings import Settings
from reid_model import Stage

OTHER_BUILD = (
    "If this machine has an NVIDIA GPU, install a build of torch that fits it and its driver: pytorch.org/get-started "
    "gives the address, which make takes as TORCH_INDEX"
)
COMPILED_CLIENTS: weakref.WeakSet[Client] = weakref.WeakSet()


def _chosen(s: Settings) -> torch.device:
    """The device that the settings name, or the best there is. Under torchrun each rank takes its own GPU."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    kinds = [kind for kind in available if available[kind]]
    kind, _, index = (kinds[0] if s.device == "auto" else s.device).partition(":")
    if kind not in kinds or not (index or "0").isdigit():
        advice = f" {OTHER_BUILD}." if kind == "cuda" and not available["cuda"] else ""
        raise UserError(f"--device {s.device} is not available here. Choose from: {', '.join(kinds)}.{advice}")
    if kind == "mps" and s.precision in ("bf16", "fp16"):
        raise UserError(f"--precision {s.precision} is for CUDA and CPU. Drop the flag on MPS.")
    if kind != "cuda":
        return torch.device(kind)
    device, gpus = torch.device("cuda", int(index or os.environ.get("LOCAL_RANK", "0"))), torch.cuda.device_count()
    if device.index >= gpus:
        raise UserError(f"there is no {device}: this machine has {gpus} GPUs, and each rank needs one")
    try:  # torch calls a GPU available even if it has no kernels for it
        x = torch.ones(1, 3, 4, 4, device=device)
        (torch.conv2d(x, x) + x[0, 0] @ x[0, 0]).sum().item()
    except RuntimeError as error:
        reason = _first_line(error)
        if "out of memory" in reason or "busy" in reason:
            raise UserError(f"{device} is taken ({reason}). Free it, or choose another with --device.") from error
        raise UserError(f"torch cannot use {device} ({reason}). {OTHER_BUILD}. Or pass --device cpu.") from error
    return device


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


@contextlib.contextmanager
def using_device(s: Settings) -> Iterator[torch.device]:
    """The device, with torch set up for it, whatever the caller had set. Afterwards the caller's state is back."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        stack.enter_context(_tf32_put_back())

        # As in a new process
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")
        stack.enter_context(torch.inference_mode(False))  # which also turns gradients on
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))

        # As the settings say
        device = _chosen(s)
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda"))
        if s.threads:
            torch.set_num_threads(s.threads)
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            torch.use_deterministic_algorithms(s.deterministic)
            cudnn.benchmark = not s.deterministic
            cudnn.allow_tf32 = s.precision != "fp32"
        if s.compile:
            stack.enter_context(_compiling())
        yield device


@contextlib.contextmanager
def _tf32_put_back() -> Iterator[None]:
    """torch has old switches and new ones. Setting an old one sets both, and reading it fails if they disagree."""
    with contextlib.ExitStack() as stack:
        for kernels in (cudnn.conv, rnn, cuda.matmul, mkldnn.matmul):  # type: ignore[attr-defined]
            stack.callback(setattr, kernels, "fp32_precision", kernels.fp32_precision)
        with contextlib.suppress(RuntimeError):
            stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        with contextlib.suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        yield


@contextlib.contextmanager
def _compiling() -> Iterator[None]:
    """torch.compile's settings for `compile_stages`, and a short message when it cannot compile."""
    import torch._dynamo
    import torch._functorch.config

    try:
        with (
            torch._dynamo.config.patch(recompile_limit=64),  # stages share one `forward`, in many modes and sizes
            torch._functorch.config.patch(donated_buffer=False),  # DACS goes back through f_G(x') twice
        ):
            yield
    except torch._dynamo.exc.ShortenTraceback as error:  # whatever a backend raises
        reason = _first_line(getattr(error, "inner_exception", error))
        needs = "It needs a C++ compiler, and on CUDA also Triton, which Windows lacks"
        raise UserError(f"--compile failed ({reason}). {needs}. Install them, or drop the flag.") from error


def keep_freed_memory() -> None:
    """glibc hands each large block back to the system when it is freed, so a CPU step would fault all its
    activations in anew, and a site each upload. Only its main arena can keep them, so every thread gets that one.
    This cannot be undone, so only a command calls it, and never a library function."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max, m_arena_max, libc = -1, -4, -8, ctypes.CDLL(None)
        libc.mallopt(m_arena_max, 1)
        libc.mallopt(m_mmap_max, 0)
        libc.mallopt(m_trim_threshold, 2**31 - 1)


def precision_of(s: Settings, device: torch.device, method: type[Client] = Client) -> str:
    """A user's own `step` may call `loss.backward()`, which underflows in fp16, so `auto` does not give it that."""
    if s.precision != "auto":
        return s.precision
    if device.type != "cuda":
        return "fp32"
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return "bf16"
    scales_its_losses = any(method.step is ours.step for ours in METHODS.values())
    return "fp16" if scales_its_losses else "fp32"


def compile_stages(module: nn.Module, backend: str = "inductor") -> None:
    """Compile the backbone's stages, where the time goes. What a method does between them stays plain Python."""
    stages = weakref.WeakSet(stage for stage in module.modules() if isinstance(stage, Stage))
    for stage in stages:
        stage.compile(backend=backend, dynamic=False)
    weakref.finalize(module, _uncompile, stages)


def _uncompile(stages: Iterable[Stage]) -> None:
    """A compiled stage refers to itself, so its weights would outlast their client on the device."""
    for stage in stages:
        stage._compiled_call_impl = None


@functools.cache
def _graph_stream(device: int) -> torch.cuda.Stream:
    """One for all turns, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


class GraphedStep:
    """A client's whole step, optimisers included, as one CUDA graph. The first steps run as usual, to warm up."""

    def __init__(self, step: Step, warmup: int = 3) -> None:
        self.step, self.warmup, self.stream = step, warmup, _graph_stream(torch.cuda.current_device())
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
            for value in vars(getattr(self.step, "__self__", self)).values():  # earlier, each eager step would warn
                for group in value.param_groups if isinstance(value, torch.optim.AdamW) else ():
                    group["capturable"] = True
            with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
                self.losses = self.step(self.x, self.y)
        self.x.copy_(x)
        self.y.copy_(y)
        self.graph.replay()
        return self.losses


def _with_tf32(step: Step, x: Tensor, y: Tensor) -> State:
    """TF32 for the matrix products of a step. Those of scoring, whose near ties decide a rank, stay in fp32."""
    with _tf32_put_back():
        cuda.matmul.allow_tf32 = True
        return step(x, y)


def fast_step(client: Client, graph: bool = False) -> Step:
    """`client.step`, as fast as its settings allow. Call it inside `using_device`. `graph` asks for a CUDA graph
    even without --compile."""
    s, step, on_cuda = client.settings, client.step, next(client.parameters()).is_cuda
    if s.compile:
        if COMPILED_CLIENTS:  # an earlier one is caught in a cycle. Collecting takes longer than several steps
            gc.collect()
        COMPILED_CLIENTS.add(client)
        compile_stages(client)
    if graph or (s.compile and on_cuda and client.fixed_step):
        step = GraphedStep(step)
    return functools.partial(_with_tf32, step) if on_cuda and s.precision != "fp32" else step


def peak_memory_gb(device: torch.device) -> float | None:
    """Of the GPU if there is one, and otherwise of this process. None where the system does not say."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    try:
        import resource
    except ImportError:
        return None
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
