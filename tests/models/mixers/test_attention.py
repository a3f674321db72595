import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from comparison import DEVICE, assert_close, randn
from gatefuse.kernels import select
from gatefuse.kernels.flex import BLOCK, block_mask
from gatefuse.models import ModelConfig
from gatefuse.models.mixers.attention import Attention


def rotated(x, position):
    half = x.shape[-1] // 2
    turns = position * 1e4 ** -(torch.arange(half, device=x.device) / half)
    z = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(turns), turns)
    return torch.cat([z.real, z.imag], -1)


@pytest.mark.parametrize("window", [None, 1, 5])
def test_matches_a_loop_over_tokens(window):
    config = ModelConfig(8, 1, 8, 0, pooled_head_dim=4, attention_scale=1.5)
    layer = Attention(config, select(), window).to(DEVICE)
    layer.key_shift.data.uniform_()
    x, bounds = randn(1, 23, 8, scale=30), [0, 7, 8, 23]
    q, k, v = layer.project(x[0]).view(23, 3, 2, 4).unbind(1)
    wanted = []
    for start, end in itertools.pairwise(bounds):
        keys = []
        for t in range(start, end):
            key = k[t] + layer.key_shift.view(2, 4) * ((t > start) * k[t - 1] - k[t])
            query, key = (rotated(torch.rms_norm(e, [4], eps=1e-6), t - start) for e in (q[t], key))
            keys = [*keys, key][-(window or 99) :]
            scores = (torch.stack(keys) * query).sum(-1, keepdim=True) * 1.5 / math.sqrt(4)
            weights = scores.softmax(0)
            wanted.append(layer.out((weights * v[t + 1 - len(keys) : t + 1]).sum(0).flatten()))
    resets = torch.isin(torch.arange(23), torch.tensor(bounds))[None].to(DEVICE)
    assert_close(layer(x, resets)[0][0], torch.stack(wanted))


@given(st.integers(1, 700), st.integers(1, 700), st.sets(st.integers(0, 699), max_size=4))
def test_block_mask_lists_every_block_with_a_visible_key_and_skips_the_rest(length, window, starts):
    time = torch.arange(length)
    first = (time * torch.isin(time, torch.tensor([0, *starts]))).cummax(0).values
    first = first.maximum(time - window + 1)
    visible = (time <= time[:, None]) & (time >= first[:, None])
    mask = block_mask(first[None].int(), first[None].int())
    for row, queries in enumerate(visible.split(BLOCK)):
        blocks = dict(enumerate(queries.split(BLOCK, 1)))
        whole = mask.full_kv_indices[0, 0, row, : mask.full_kv_num_blocks[0, 0, row]].tolist()
        partial = mask.kv_indices[0, 0, row, : mask.kv_num_blocks[0, 0, row]].tolist()
        assert sorted(whole + partial) == [index for index in blocks if blocks[index].any()]
        assert all(blocks[index].all() for index in whole)


@pytest.mark.gpu
def test_training_gives_the_dense_values_and_gradients_and_repeats_its_bits():
    x, resets = randn(2, 600, 128, scale=3).requires_grad_(), torch.rand(2, 600).cuda() < 0.004
    for window in (None, 200):
        layer = Attention(
            ModelConfig(128, 1, 8, 0, attention_scale=1.5), select("fused"), window
        ).cuda()

        def results(narrow, layer=layer):
            with torch.autocast("cuda", torch.bfloat16, enabled=narrow):
                y = layer(x, resets)[0].float()
            return [y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])]

        for got, again, wanted in zip(results(True), results(True), results(False), strict=True):
            assert_close(got, wanted, 2e-2)
            assert torch.equal(got, again)
