"""Graphs that outlast a call. On a CPU, a stand-in runs the step in place of its replay."""

import copy
import dataclasses
import itertools

import numpy as np
import pytest
import torch

from comparison import DEVICE, assert_close
from forcing import Forcing
from gatefuse.kernels import select
from gatefuse.models import LanguageModel, ModelConfig, decoding_graphs, generation, register_mixer
from gatefuse.models.cuda_graph import refusing_to_wait
from gatefuse.models.generation import Decoder
from gatefuse.models.mixers.recurrence import Recurrence
from gatefuse.models.sampling import Sampler, Sampling

SIZES = {"pooled_head_dim": 16, "pooled_chunk": 4, "pooled_local": 6, "pooled_window": 3}
CONFIG = ModelConfig(32, 3, 64, 3, **SIZES, mixers=["recurrence", "attention"], pooled_kind="index")
GREEDY, WARM = Sampling(0, None, None), Sampling(3, None, None)
PROMPTS = [np.arange(1, 4), np.arange(5, 7)]


@pytest.fixture
def captures(monkeypatch):
    made, graph, mm = [], decoding_graphs.CudaGraph, torch.mm
    if DEVICE == "cpu":
        graph = lambda step: step  # noqa: E731
        monkeypatch.setattr(torch, "mm", lambda a, b, out_dtype: mm(a.float(), b.float()))
    monkeypatch.setattr(decoding_graphs, "CudaGraph", lambda step: made.append(1) or graph(step))
    monkeypatch.setattr(generation, "GRAPH_STEPS", 16)
    return made


class Graphed(Decoder):
    uses_graphs = True


class Plain(Decoder):
    uses_graphs = False


@pytest.fixture
def model():
    model = LanguageModel(CONFIG, 50).to(DEVICE).eval()
    for weight in model.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    model.pointer.gate_bias.data.zero_()  # so that it copies
    return model


def stream(decoder, length, sampling=GREEDY):
    return decoder.continuations([np.arange(1, length), np.arange(5, 7)], sampling, 0)


def text(decoder, length, steps=8, sampling=GREEDY):
    return list(itertools.islice(stream(decoder, length, sampling), steps))


def test_later_calls_reuse_the_graphs_and_see_changed_weights(model, captures):
    graphed, plain = Graphed(model, 0, torch.float32), Plain(model, 0, torch.float32)
    for length in (4, 9, 13):
        assert text(graphed, length, 30 - length) == text(plain, length, 30 - length)
        model.blocks[0].mlp.down.weight.data.neg_()
    assert len(captures) == 2  # one for each size of the cache
    model.blocks[0].mlp.down.weight.data = -model.blocks[0].mlp.down.weight.data
    assert text(graphed, 4) == text(plain, 4) == text(copy.deepcopy(graphed), 4)
    assert len(captures) == 4


@pytest.mark.parametrize("reach", [0, 20])
def test_graphs_sample_the_plain_text_past_the_pointers_reach_and_repeat_it(captures, reach):
    model = LanguageModel(ModelConfig(32, 1, 32, 0, pointer_reach=reach), 50).to(DEVICE).eval()
    if reach:
        model.pointer.gate_bias.data.fill_(2)
    graphed, warm = Graphed(model, 0, torch.float32), Sampling(1.5, None, None)
    wanted = text(Plain(model, 0, torch.float32), 4, 50, warm)
    assert text(graphed, 4, 50, warm) == text(graphed, 4, 50, warm) == wanted
    assert len(captures) == (2 if reach else 1)


def test_graphs_give_the_plain_text_for_marked_prompts_under_a_penalty(model, captures):
    prompts, sampling = (
        [np.array([~0, 3, 0, 4]), np.array([~7])],
        Sampling(1.5, None, None, 0.01, 2),
    )
    graphed, plain = (
        list(
            itertools.islice(
                kind(model, None, torch.float32).continuations(prompts, sampling, 0), 20
            )
        )
        for kind in (Graphed, Plain)
    )
    assert graphed == plain and captures


@pytest.mark.gpu
@pytest.mark.parametrize("temperature", [0, 1])
def test_drawing_a_token_does_not_wait_for_the_gpu(temperature):
    logits, prompts = torch.randn(2, 50, device=DEVICE), torch.ones(2, 3, device=DEVICE).long()
    sampler = Sampler.after(prompts, Sampling(temperature, 9, 0.9, 0.1, 1.3), 0, 50)
    with refusing_to_wait(logits.device):
        sampler.draw(logits)
    assert sampler.is_seen.gather(1, sampler.tokens).all()


def test_two_live_streams_do_not_share_a_state(model, captures):
    graphed = Graphed(model, 0, torch.float32)
    alone = zip(text(graphed, 4), text(graphed, 7), strict=True)
    together = zip(stream(graphed, 4), stream(graphed, 7), strict=True)
    assert list(itertools.islice(together, 8)) == list(alone)


def test_copies_in_16_bits_give_the_logits_of_autocast_and_follow_the_weights(model, captures):
    forcing = Forcing(torch.arange(1, 17, device=DEVICE).view(2, 8), 50)
    graphed, plain = Graphed(model, 0, torch.bfloat16), Plain(model, 0, torch.bfloat16)
    for _ in range(2):
        got, wanted = forcing.logits_from(graphed, PROMPTS), forcing.logits_from(plain, PROMPTS)
        assert_close(got, wanted, 1e-2)
        model.embedding.weight.data.neg_()
    assert len(captures) == 1


def test_other_options_or_another_seed_give_their_own_text(model, captures):
    graphed, plain = Graphed(model, 0, torch.float32), Plain(model, 0, torch.float32)
    texts = []
    for sampling, seed in [(WARM, 0), (WARM, 1), (GREEDY, 1)]:
        got, wanted = (each.continuations(PROMPTS, sampling, seed) for each in (graphed, plain))
        texts.append(list(itertools.islice(got, 8)))
        assert texts[-1] == list(itertools.islice(wanted, 8))
    assert texts[0] != texts[1] != texts[2]
    assert len(captures) == 2


def fused_model(**sizes):
    """Its fused step has the eager forms of its ops on a CPU, where they are tested apart."""
    ops = select("fused")
    if DEVICE == "cpu":
        ops = dataclasses.replace(select(), backends=ops.backends)
    model = LanguageModel(dataclasses.replace(CONFIG, **sizes), 50, ops=ops).to(DEVICE).eval()
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    if model.pointer is not None:
        model.pointer.gate_bias.data.zero_()
    return model


def assert_steps_give_the_whole(model, steps, dtype=torch.float32, tolerance=1e-5):
    tokens = torch.randint(1, 50, (2, 5 + steps), device=DEVICE)
    tokens[:, 0] = tokens[1, -3] = 0
    prompts = list(tokens[:, 1:5].cpu().numpy())
    got = Forcing(tokens[:, 5:], 50).logits_from(Graphed(model, 0, dtype), prompts)
    assert_close(got, model.next_logits(tokens, tokens == 0)[0][:, 4:-1], tolerance)


LLAMA = {"mixers": ["llama", "llama_window"], "pooled_every": 0, "pointer_reach": 0, "kv_heads": 1}
LLAMA |= {"attention_window": 5, "qkv_bias": True, "out_bias": True, "qk_norm": True}
LLAMA["rope_scaling"] = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32}
SIZES_OF = {
    "gated": {"pooled_top": 2, "pointer_reach": 9},
    "llama": LLAMA,
    "shift and means": {"token_shift": True, "pooled_kind": "means", "pointer_reach": 0},
}


@pytest.mark.parametrize("sizes", SIZES_OF.values(), ids=list(SIZES_OF))
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-2)])
def test_fused_step_gives_the_logits_of_the_whole_text(captures, sizes, dtype, tolerance):
    model, calls = fused_model(**sizes), []
    mlp, ops = model.blocks[0].mlp, model.ops

    def counted(*args, **options):
        calls.append(1)
        return ops.step_linear(*args, **options)

    mlp.ops = dataclasses.replace(ops, step_linear=counted)
    assert_steps_give_the_whole(model, 40, dtype, tolerance)
    assert calls


@pytest.mark.parametrize("change", ["hook", "adapter", "patch"])
def test_fused_step_steps_aside_for_a_changed_layer(captures, monkeypatch, change):
    model = fused_model()
    mlp, forward = model.blocks[0].mlp, Recurrence.forward
    if change == "hook":
        mlp.down.register_forward_hook(lambda module, inputs, y: -y)
    elif change == "adapter":
        mlp.down = torch.nn.Sequential(mlp.down, torch.nn.Tanh())
    else:
        monkeypatch.setattr(Recurrence, "forward", lambda self, x, *rest: forward(self, -x, *rest))
    assert_steps_give_the_whole(model, 4)


@register_mixer("earlier_tokens")
class EarlierTokens(torch.nn.Module):
    """Adds the token two back. Its state swaps places, or with `grows` holds the whole text."""

    def __init__(self, config, *, ops, grows=False, waits=False):
        super().__init__()
        self.gain, self.grows, self.waits = torch.nn.Parameter(torch.ones(32)), grows, waits

    def initial_state(self, batch):
        return self.gain.new_zeros(batch, 1, 32), self.gain.new_zeros(batch, 1, 32)

    def forward(self, x, resets, state):
        state = state or self.initial_state(len(x))
        text = torch.cat([state[1], state[0], x], dim=1)
        y = self.gain * text[:, -x.shape[1] - 2 : -2] + (0 * x.sum().item() if self.waits else 0)
        if self.grows:
            return y, (text[:, -1:], text[:, :-1])
        return y, (text[:, -1:], state[0] if x.shape[1] == 1 else text[:, -2:-1])


@pytest.mark.parametrize(
    "options", [{}, {"grows": True}, pytest.param({"waits": True}, marks=pytest.mark.gpu)], ids=str
)
def test_plugin_decodes_in_a_graph_unless_its_state_grows_or_it_waits(captures, options):
    mixers = {"mixers": ["earlier_tokens"], "mixer_options": {"earlier_tokens": options}}
    model = LanguageModel(ModelConfig(32, 1, 32, 0, **mixers), 50).to(DEVICE).eval()
    assert text(Graphed(model, 0, torch.float32), 4) == text(Plain(model, 0, torch.float32), 4)
    assert len(captures) == (0 if options else 1)


def test_mixer_with_a_wrong_state_generates_by_reading_again(monkeypatch):
    config = ModelConfig(32, 1, 32, 0, mixers=["earlier_tokens"])
    model = LanguageModel(config, 50).to(DEVICE).eval()
    wanted = text(Plain(copy.deepcopy(model), 0, torch.float32), 4)
    forward = EarlierTokens.forward

    def forgetful(self, x, resets, state):
        return forward(self, x, resets, None)

    monkeypatch.setattr(EarlierTokens, "forward", forgetful)
    assert text(Plain(model, 0, torch.float32), 4) == wanted
