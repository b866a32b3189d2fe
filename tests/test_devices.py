"""Autocast and torch.compile on the CPU; CUDA where there is one."""

import functools

import pytest
import torch
from helpers import batch, client_of, main, result
from torch.testing import assert_close

import devices
from evaluate import cmc_map
from methods import METHODS

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("method", ["dacs+stablefdg", "dacs+snr"])
def test_under_autocast_stages_are_bf16_and_losses_fp32(method):
    client, kinds = client_of(method, precision="bf16"), []
    client.model.extractor.stages[3].register_forward_hook(lambda _, __, output: kinds.append(output.dtype))
    losses = client.step(*batch())
    assert set(kinds) == {torch.bfloat16} and {value.dtype for value in losses.values()} == {torch.float32}
    assert_close(losses["expert"], client_of(method, precision="fp32").step(*batch())["expert"], rtol=0.05, atol=0)


def test_a_compiled_step_equals_the_eager_one(monkeypatch):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    graphs = []
    backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph) or make_boxed_func(graph))
    monkeypatch.setattr(devices, "compile_stages", functools.partial(devices.compile_stages, backend=backend))
    counts = []
    for _ in range(2):
        eager, compiled = client_of("dacs", torch.float64), client_of("dacs", torch.float64, compile=True)
        for client in (eager, compiled):
            devices.fast_step(client)(*batch(torch.float64))
        assert_close(compiled.state_dict(), eager.state_dict())
        counts.append(len(graphs))
    assert counts[0] == counts[1] > 0  # the next client compiles nothing anew


@cuda
@pytest.mark.parametrize("method", METHODS)
def test_every_method_on_cuda(method, reid, out):
    assert main(reid, "--method", method, "--device", "cuda", "--out", out) == 0
    assert main(reid, "--method", method, "--device", "cuda", "--out", out, "--rounds", 3, "--resume") == 0
    assert result(out)["device"] == "cuda:0"


@cuda
def test_a_cuda_graph_replays_the_eager_step():
    eager, graphed = (client_of("dacs", torch.float64, device="cuda", precision="fp32") for _ in range(2))
    step = devices.GraphedStep(graphed.step)
    for _ in range(6):
        x, y = torch.randn(8, 3, 16, 16, device="cuda", dtype=torch.float64), batch()[1].cuda()
        assert_close(step(x, y), eager.step(x, y))
    assert_close(graphed.state_dict(), eager.state_dict())


@cuda
def test_compile_on_cuda(reid, out):
    assert main(reid, "--device", "cuda", "--compile", "--iters", 6, "--out", out) == 0


@cuda
def test_scoring_on_cuda():
    arguments = torch.randn(50, 8), torch.randn(200, 8), *(torch.randint(k, (n,)) for k in (9, 3) for n in (50, 200))
    assert cmc_map(*(each.cuda() for each in arguments)).mAP == pytest.approx(cmc_map(*arguments).mAP)
