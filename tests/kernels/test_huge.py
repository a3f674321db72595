"""Sizes past 32-bit offsets and past the limits of a grid. The end must equal a run alone."""

import pytest
import torch

from comparison import assert_close
from gatefuse.kernels import fused

pytestmark = [pytest.mark.gpu, pytest.mark.huge, pytest.mark.xdist_group("huge")]


def first(outputs):
    return outputs[0] if isinstance(outputs, tuple) else outputs


def last_of(like, *shape):
    return like.new_ones((), dtype=torch.int64).expand(len(like), *shape)


OPS = {
    "scan": lambda x: fused.gated_scan(x, x, logits=True),
    "swiglu": fused.swiglu,
    "softmax": lambda x: fused.softmax(x.flatten(1)),
    "log_softmax": lambda x: fused.log_softmax(x.flatten(1)),
    "cross_entropy": lambda x: fused.cross_entropy(x.flatten(1), last_of(x), reduction="none"),
    "mean_pool": lambda x: fused.mean_pool(x, 64),
    "segment_mean": lambda x: fused.segment_mean(x, last_of(x, 1), 2 * last_of(x, 1)),
    "pooled_attention": lambda x: fused.pooled_attention(
        *[x.unflatten(2, (-1, min(x.shape[2], 64)))] * 3, local=32, top=0
    ),
    "pointer_logsumexp": lambda x: fused.pointer_logsumexp(
        x[..., :128], x[..., -128:], last_of(x, x.shape[1]), last_of(x, x.shape[1])
    ),
    "pointer_norm": lambda x: fused.pointer_norm(x, *x.new_zeros(2, 1), x.shape[2] // 3 - 1, 2),
    "add_rms_norm": lambda x: fused.add_rms_norm(x, None, x.new_ones(x.shape[-1])),
}


@pytest.fixture(autouse=True)
def memory_given_back():
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("shape", [(43000, 131, 384), (70000, 3, 16)], ids=["2^31", "batch 70000"])
@pytest.mark.parametrize("op", OPS)
def test_last_sequences_equal_a_separate_run(op, shape):
    def last_sequences(x):
        y = first(OPS[op](x.requires_grad_()))
        (gradient,) = torch.autograd.grad(y, x, y.detach())
        return y[-2:].detach().clone(), gradient[-2:].clone()

    x = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
    for got, wanted in zip(last_sequences(x), last_sequences(x[-2:].detach().clone()), strict=True):
        assert_close(got, wanted, 1e-3)


def test_pooled_attention_on_a_long_sequence_is_linear_in_memory_and_passes_32_bit_offsets():
    length, tail = 2**20 + 77, 5000  # the partial results have over 2^31 elements
    x = torch.randn(1, length, 8, 64, dtype=torch.bfloat16, device="cuda")
    resets = torch.arange(length, device="cuda")[None] == length - tail

    def last_document(x, resets):
        y = fused.pooled_attention(x.requires_grad_(), x.flip(3), x, resets=resets)
        (gradient,) = torch.autograd.grad(y, x, y.detach())
        return y[:, -tail:].detach(), gradient[:, -tail:]

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    whole = last_document(x, resets)
    assert torch.cuda.max_memory_allocated() - before < 12 * x.nbytes
    for got, wanted in zip(whole, last_document(x[:, -tail:].detach().clone(), None), strict=True):
        assert_close(got, wanted, 2e-2)


def test_linear_loss_holds_a_fraction_of_its_logits():
    x = torch.randn(43000, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    weight = torch.randn(50304, 64, dtype=torch.bfloat16, device="cuda") / 8
    target = torch.randint(50304, (43000,), device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    (whole,) = torch.autograd.grad(
        fused.linear_cross_entropy(x, weight, target, reduction="sum"), x
    )
    assert torch.cuda.max_memory_allocated() - before < 43000 * 50304 * x.itemsize / 2
    loss = fused.linear_cross_entropy(x[-9:], weight, target[-9:], reduction="sum")
    assert_close(whole[-9:], torch.autograd.grad(loss, x)[0][-9:], 1e-2)
