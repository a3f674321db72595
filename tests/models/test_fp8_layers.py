"""fp8 runs each layer's own code, and its fusions hide nothing."""

import dataclasses

import pytest
import torch
from torch import nn

from comparison import DEVICE, assert_close
from gatefuse.kernels import fused, select
from gatefuse.kernels.fused._launch import is_hopper
from gatefuse.models import LanguageModel, ModelConfig, Recurrence
from gatefuse.models.fp8_scales import Fp8Scales
from gatefuse.models.layers import AddRMSNorm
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


def fused_passes(prepare=lambda model: None, **options):
    """The gradients of two fused blocks, and how many of their norms had an add left to do."""
    torch.manual_seed(0)
    config = ModelConfig(16, 2, 16, 0, zero_init=False, pointer_reach=0, **options)
    model = LanguageModel(config, 20, ops=select("fused")).to(DEVICE)
    adds = []

    def counting(x, residual, *arguments):
        adds.append(residual is not None)
        return fused.fp8_norm(x, residual, *arguments)

    for norm in model.modules():
        if isinstance(norm, AddRMSNorm):
            norm.ops = dataclasses.replace(norm.ops, fp8_norm=counting)
    prepare(model)
    scales = Fp8Scales(model, torch.device(DEVICE))
    hidden(model).mul(torch.randn(16, 16).to(DEVICE) / 64).sum().backward()
    results = {name: weight.grad for name, weight in model.named_parameters()}
    return results | {"sites": torch.stack(scales.sites)[:, 1]}, sum(adds[:4])


@pytest.mark.skipif(not is_hopper(torch.device(DEVICE)), reason="other GPUs add in the norm")
@pytest.mark.parametrize("recomputes", [False, pytest.param(True, marks=pytest.mark.full)])
def test_matmuls_add_to_the_stream_what_the_norms_would_unless_a_hook_looks_on(recomputes):
    seen = []

    def prepare(model):
        model.activation_checkpointing = recomputes

    def add_hook(model):
        model.blocks[1].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1]))

    (got, adds), (wanted, hooked_adds) = fused_passes(prepare), fused_passes(add_hook)
    assert (adds, hooked_adds) == (0, 3)
    assert [type(residual) for residual in seen] == [torch.Tensor]
    for name, each in wanted.items():
        assert_close(got[name], each, 1e-6 if DEVICE == "cpu" else 3e-2)


@pytest.mark.parametrize("option", [{"dropout": 0.1}, {"residual_in_fp32": True}], ids=str)
def test_norms_do_the_adds_under_dropout_and_on_a_stream_in_fp32(option):
    assert fused_passes(**option)[1] >= 3


def test_heads_get_the_same_gradients_when_a_hook_parts_their_projection_from_their_norm():
    def gradients(hook):
        torch.manual_seed(0)
        config = ModelConfig(16, 1, 16, 1, pooled_head_dim=16, zero_init=False)
        model = LanguageModel(config, 20, ops=select(norm="fused")).to(DEVICE)
        heads = model.blocks[0].mixer
        if hook:
            heads.project.register_forward_hook(hook)
        Fp8Scales(model, torch.device(DEVICE))
        (hidden(model) * torch.arange(16, device=DEVICE)).sum().backward()
        return heads.project.weight.grad, heads.key_shift.grad

    seen = []
    apart = gradients(lambda layer, inputs, packed: seen.append(packed.shape))
    assert seen == [(1, 16, 48)]
    for got, wanted in zip(gradients(None), apart, strict=True):
        assert_close(got, wanted, 5e-2)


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
