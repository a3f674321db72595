"""Buckets of gradients, on one rank. `test_parallel.py` has their sums over two."""

import pytest
import torch
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint

import gatefuse
from comparison import DEVICE, randn
from gatefuse.kernels import select
from gatefuse.models.cuda_graph import CudaGraph
from gatefuse.recipes.training.buckets import Buckets

OPS = select("fused")


@pytest.fixture(autouse=True)
def one_rank():
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def layers(width):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(12))).to(DEVICE)


def test_later_layers_are_packed_before_the_backward_pass_reaches_the_first():
    model, x = layers(5), randn(3, 5).requires_grad_()
    buckets, packed = Buckets(list(model.parameters()), None, OPS), []
    x.register_hook(lambda _: packed.extend(bool(each.packed.any()) for each in buckets.buckets))
    with buckets.filling():
        model(x).sum().backward()
    assert len(packed) >= 8 and all(packed[:-1])


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
def test_weight_that_the_loss_does_not_use_gets_no_gradient_and_holds_up_no_other(dtype):
    model, x, unused = layers(5), randn(3, 5), nn.Parameter(randn(1))
    wanted = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    buckets = Buckets([*model.parameters(), unused], dtype, OPS)
    with buckets.filling():
        model(x).sum().backward()
    buckets.reduce()
    assert unused.grad is None
    for weight, gradient in zip(model.parameters(), wanted, strict=True):
        assert torch.equal(weight.grad, gradient.to(dtype).float())


def test_gradient_that_comes_after_its_bucket_has_left_is_refused():
    model, x = layers(5), randn(3, 5).requires_grad_()
    loss = checkpoint(model, checkpoint(model, x, use_reentrant=True), use_reentrant=True).sum()
    filling = Buckets(list(model.parameters()), None, OPS).filling()
    with pytest.raises(gatefuse.UserError, match="use_reentrant=False"), filling:
        loss.backward()


@pytest.mark.gpu
def test_each_reduction_waits_for_its_part_of_this_replay():
    """The passes are slow, so a reduction that did not wait would find the last replay's values."""
    model, inputs = layers(1024), randn(5, 8192, 1024)
    weights = list(model.parameters())
    wanted = [torch.autograd.grad(model(x).square().sum(), weights) for x in inputs]
    buckets, got = Buckets(weights, torch.bfloat16, OPS), []

    def backward(x):
        with buckets.filling():
            model(x).square().sum().backward()

    graph = CudaGraph(backward)
    for x in inputs:
        model.zero_grad()
        graph(x)
        buckets.reduce()
        got.append([weight.grad.clone() for weight in weights])
    torch.testing.assert_close(got, wanted, rtol=2**-7, atol=1e-5)
