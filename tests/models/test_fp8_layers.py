"""fp8 runs each layer's own code, and its fusions hide nothing."""

import pytest
import torch
from torch import nn

from comparison import DEVICE, assert_close
from gatefuse.kernels import select
from gatefuse.models import LanguageModel, ModelConfig, Recurrence
from gatefuse.models.fp8_scales import Fp8Scales
from gatefuse.recipes.base import machine

pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not machine.has_fp8(), reason="needs fp8")


def in_fp8(prepare=lambda model: None):
    torch.manual_seed(0)
    config = ModelConfig(16, 1, 16, 0, zero_init=False)
    model = LanguageModel(config, 20, ops=select(norm="fused")).to(DEVICE)
    prepare(model)
    return model, Fp8Scales(model, torch.device(DEVICE))


def hidden(model):
    with torch.autocast(DEVICE, torch.bfloat16):
        return model(torch.arange(16, device=DEVICE)[None])[0]


def test_patched_forward_is_called_and_gets_a_tensor(monkeypatch):
    wanted = hidden(in_fp8()[0])
    forward, seen = Recurrence.forward, []
    monkeypatch.setattr(
        Recurrence, "forward", lambda self, x, *a: seen.append(x) or forward(self, x * 1, *a)
    )
    assert_close(hidden(in_fp8()[0]), wanted, 5e-2)
    assert seen[0].square().mean().item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("name", ["recurrence", "recurrence.project", "mlp.up", "mlp.down"])
def test_hook_is_called_with_a_tensor(name):
    seen = []

    def add_hook(model):
        layer = model.blocks[0].get_submodule(name)
        layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))

    assert_close(hidden(in_fp8(add_hook)[0]), hidden(in_fp8()[0]), 5e-2)
    assert [type(each) for each in seen] == [torch.Tensor]


def test_layer_can_stay_out_of_fp8():
    _, scales = in_fp8(lambda model: setattr(model.blocks[0].mlp, "fp8", False))
    wanted = ["blocks.0.recurrence.project", "blocks.0.recurrence.out", "cross_entropy"]
    assert list(scales.state_dict()["peaks"]) == wanted


def test_any_linear_layer_keeps_its_bias_takes_no_tokens_and_honours_a_region_in_fp32():
    model, _ = in_fp8(lambda model: model.add_module("own", nn.Linear(5, 3, device=DEVICE)))
    x = torch.randn(7, 5, device=DEVICE)
    wanted = nn.functional.linear(x, model.own.weight, model.own.bias)
    assert torch.equal(model.own(x), wanted)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_close(model.own(x).float(), wanted, 0.1)
        assert not torch.equal(model.own(x), nn.Linear.forward(model.own, x))
        assert model.own(x[:0]).shape == (0, 3)
