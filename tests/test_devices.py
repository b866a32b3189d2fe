"""Autocast and torch.compile on the CPU. test_cuda.py has what needs a GPU."""

import functools

import pytest
import torch
from helpers import batch, client_of
from torch.testing import assert_close

import devices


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
