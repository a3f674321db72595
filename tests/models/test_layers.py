"""The MLP fuses its matmuls only while that skips nothing; and the token shift."""

import dataclasses

import pytest
import torch

from comparison import assert_close
from gatefuse.kernels import select
from gatefuse.models import SwiGLUMLP
from gatefuse.models.mixers.token_shift import TokenShift

HOOKS = ["forward_pre_hook", "forward_hook", "full_backward_pre_hook", "full_backward_hook"]


@pytest.mark.parametrize("name", ["up", "down"])
@pytest.mark.parametrize("hook", HOOKS)
def test_hook_on_a_projection_is_called(name, hook):
    mlp, x, calls = SwiGLUMLP(8, 8), torch.randn(2, 8, requires_grad=True), []
    wanted = mlp(x)
    getattr(getattr(mlp, name), f"register_{hook}")(lambda *_: calls.append(1))
    (got := mlp(x)).sum().backward()
    assert calls == [1]
    assert_close(got, wanted)


def test_only_plain_projections_take_the_fused_path():
    mlp = SwiGLUMLP(8, 8, ops=dataclasses.replace(select(), swiglu_mlp=lambda *_: "fused"))
    x, plain = torch.randn(2, 8), mlp.up
    assert mlp(x) == "fused"
    patched = torch.nn.Linear(8, 16, bias=False)
    patched.forward = plain.forward
    for mlp.up in (torch.nn.Sequential(plain), torch.nn.Linear(8, 16), patched):
        assert torch.equal(mlp(x), mlp.down(select().swiglu(mlp.up(x))))


def test_the_token_shift_gives_a_share_of_the_token_before_in_the_same_document():
    shift = TokenShift(width=1)
    x = torch.tensor([[[4.0], [8.0], [12.0], [16.0]]])
    y, _ = shift(x, torch.tensor([[False, False, True, False]]))
    assert y.flatten().tolist() == [0, 1, 0, 3]
