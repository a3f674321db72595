"""Gradients in buckets, each summed over the ranks while the backward pass goes on.

DDP does this from hooks, which do not run in the replay of a CUDA graph. Here the hooks only pack a
bucket and record an event, and a graph holds both. The host launches the graph, and then queues
each bucket's all-reduce behind its event, on another stream. So no collective is captured.
"""

import contextlib
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, distributed

from ...kernels import Ops
from ..base.errors import UserError

BUCKETS = 8  # or somewhat more. Only the last one's reduction is not hidden
ALIGNMENT = 64  # of each gradient, in elements, as the optimisers' widest loads need


class Bucket:
    def __init__(self, weights: list[Tensor], dtype: torch.dtype | None, ops: Ops) -> None:
        """`dtype` is that of the reduction, by default the weights' own."""
        self.weights = weights
        self.ops = ops
        self.sizes = [weight.numel() + -weight.numel() % ALIGNMENT for weight in weights]
        self.summed = weights[0].new_zeros(sum(self.sizes))
        self.packed = self.summed.to(dtype or self.summed.dtype)  # may be the same tensor
        self.slots, self.gradients = self._by_weight(self.packed), self._by_weight(self.summed)
        self.present: list[Tensor] = []  # the weights that the passes gave a gradient
        self.is_ready = torch.cuda.Event(external=True) if self.packed.is_cuda else None

    def _by_weight(self, flat: Tensor) -> dict[Tensor, Tensor]:
        parts = zip(self.weights, flat.split(self.sizes), strict=True)
        return {weight: part[: weight.numel()].view(weight.shape) for weight, part in parts}

    def pack(self) -> None:
        """Takes the gradients from the weights, which frees their memory."""
        grads = {weight: weight.grad for weight in self.weights if weight.grad is not None}
        self.present = list(grads)
        if grads:
            self.ops.copy_all([self.slots[weight] for weight in grads], list(grads.values()))
        for weight in grads:
            weight.grad = None
        if self.is_ready is not None:
            self.is_ready.record()

    def reduce(self) -> None:
        if self.is_ready is not None:
            self.is_ready.wait()
        distributed.all_reduce(self.packed)
        if self.packed is not self.summed:
            self.summed.copy_(self.packed)
        for weight in self.present:
            weight.grad = self.gradients[weight]


class Buckets:
    def __init__(self, weights: list[Tensor], dtype: torch.dtype | None, ops: Ops) -> None:
        """`weights` are in the order of the forward pass."""
        self.buckets = [Bucket(group, dtype, ops) for group in _groups(weights[::-1])]
        # With priority, a reduction starts as soon as the passes leave it a multiprocessor.
        self.stream = torch.cuda.Stream(priority=-1) if weights[0].is_cuda else None

    @contextlib.contextmanager
    def filling(self) -> Iterator[None]:
        """Around the last backward pass of a step."""
        awaited = {bucket: set(bucket.weights) for bucket in self.buckets}
        bucket_of = {weight: bucket for bucket in self.buckets for weight in bucket.weights}

        def arrived(weight: Tensor) -> None:
            bucket = bucket_of[weight]
            if not awaited[bucket]:
                raise UserError(
                    "a weight got a gradient after its reduction had begun, as under reentrant "
                    "checkpointing: give checkpoint() use_reentrant=False, or set cuda_graphs=false"
                )
            awaited[bucket].discard(weight)
            if not awaited[bucket]:
                bucket.pack()

        with contextlib.ExitStack() as hooks:
            for weight in bucket_of:
                hooks.enter_context(weight.register_post_accumulate_grad_hook(arrived))
            yield
        for bucket in self.buckets:
            if awaited[bucket]:  # it has a weight that the loss does not use
                bucket.pack()

    def pack(self) -> None:
        for bucket in self.buckets:
            bucket.pack()

    def reduce(self) -> None:
        """Once the passes are queued. The sums have the same addresses at every step."""
        with contextlib.nullcontext() if self.stream is None else torch.cuda.stream(self.stream):
            for bucket in self.buckets:
                bucket.reduce()
        if self.stream is not None:
            torch.cuda.current_stream().wait_stream(self.stream)


def _groups(weights: list[Tensor]) -> Iterator[list[Tensor]]:
    """Runs of `weights` of one dtype, each within its share of the elements or of one weight."""
    limit = sum(weight.numel() for weight in weights) / BUCKETS
    for _, alike in itertools.groupby(weights, key=lambda weight: weight.dtype):
        group: list[Tensor] = []
        for weight in alike:
            if group and sum(each.numel() for each in (*group, weight)) > limit:
                yield group
                group = []
            group.append(weight)
        yield group
