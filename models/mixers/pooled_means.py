"""Attention to the means of a document's recent chunks, at a cost linear in length.

Chunks are counted from each document's start, so they lie anywhere in a packed row. But their ends
are at least `chunk` tokens apart, so the chunk that ends at token `e` can have slot `e // chunk` to
itself. A document's chunks then fill consecutive slots, and a token sees a range of them. No shape
depends on the data, and nothing is gathered.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels import Ops, select
from ..config import ModelConfig
from ..layers import INIT_STD, linear

NO_CHUNK = -(2**62)  # the end of an empty slot: before every document


class PooledState(NamedTuple):
    position: Tensor  # [B], tokens of the current document so far
    open_sum: Tensor  # [B, width], the sum of its unfinished chunk
    memory: Tensor  # [B, window, 2 * width], keys and values of its last chunks


class PooledHeads(nn.Module):
    """Each token attends to an empty slot and to the last `window` chunks before its own."""

    def __init__(
        self,
        width: int,
        *,
        head_dim: int = ModelConfig.pooled_head_dim,
        chunk: int = ModelConfig.pooled_chunk,
        window: int = ModelConfig.pooled_window,
        recency: float = ModelConfig.pooled_recency,
        ops: Ops | None = None,
        out_std: float = INIT_STD,
    ) -> None:
        super().__init__()
        if width % head_dim:
            raise ValueError(f"head_dim must divide width ({width}), got {head_dim}")
        self.ops = ops or select()
        self.width, self.head_dim, self.chunk, self.window = width, head_dim, chunk, window
        self.recency = recency
        self.query = linear(width, width)
        self.key_value = linear(width, width, parts=2)
        self.out = linear(width, width, out_std)

    def initial_state(self, batch: int) -> PooledState:
        like = self.query.weight
        return PooledState(
            like.new_zeros(batch, dtype=torch.int64),
            like.new_zeros(batch, self.width),
            like.new_zeros(batch, self.window, 2 * self.width),
        )

    def forward(
        self, x: Tensor, resets: Tensor | None = None, state: PooledState | None = None
    ) -> tuple[Tensor, PooledState | None]:
        """`x` is `[B, T, width]` and `resets` marks document starts. A state in gives one out."""
        batch, length, _ = x.shape

        # Times are relative to this row: what came before it, in a carried state, is negative.
        time = torch.arange(length, device=x.device)
        before = time.new_zeros(batch, 1) if state is None else state.position[:, None]
        if resets is None:
            document_start = -before.expand(batch, length)
        else:
            document_start = torch.where(resets, time, -before).cummax(1).values
        position = time - document_start
        in_chunk = position % self.chunk
        ends = torch.where(in_chunk == self.chunk - 1, time, NO_CHUNK)
        ends = F.pad(ends, (0, -length % self.chunk), value=NO_CHUNK)
        memory = self._keys_and_values(x, ends.unflatten(1, (-1, self.chunk)).amax(2), state)

        stop = (time + (self.chunk - 1) - in_chunk) // self.chunk + self.window
        first = stop - (position // self.chunk).clamp(max=self.window)
        queries = self.query(x).unflatten(2, (-1, self.head_dim))
        slots = memory.unflatten(2, (2, -1, self.head_dim))
        y = self.ops.banded_attention(
            queries, slots, first, stop, self.chunk, self.window, self.recency
        )
        y = self.out(y.flatten(2))
        return y, None if state is None else self._next_state(state, x, memory, position[:, -1] + 1)

    def _keys_and_values(self, x: Tensor, ends: Tensor, state: PooledState | None) -> Tensor:
        """Keys and values `[B, window + slots, 2 * width]` of the carried chunks and the new."""
        starts = ends - (self.chunk - 1)
        means = self.ops.segment_mean(x, starts, torch.full_like(starts, self.chunk))
        if state is None:
            return F.pad(self.key_value(means), (0, 0, self.window, 0))
        # The first chunk may have begun before this row.
        earlier = (-starts[:, :1]).clamp(0, self.chunk)
        total = means[:, 0].to(state.open_sum.dtype) * (self.chunk - earlier)
        first = (total + state.open_sum * (earlier > 0)) / self.chunk
        new = self.key_value(torch.cat([first[:, None].to(means.dtype), means[:, 1:]], dim=1))
        return torch.cat([state.memory.to(new.dtype), new], dim=1)

    def _next_state(
        self, state: PooledState, x: Tensor, memory: Tensor, position: Tensor
    ) -> PooledState:
        length = x.shape[1]
        unfinished = position[:, None] % self.chunk
        mean = self.ops.segment_mean(x, length - unfinished, unfinished)[:, 0]
        open_sum = mean.to(state.open_sum.dtype) * unfinished.clamp(max=length)
        open_sum = open_sum + state.open_sum * (unfinished > length)
        slots = (length - 1 - unfinished) // self.chunk + 1
        slots = slots + torch.arange(self.window, device=x.device)
        return PooledState(position, open_sum, memory.take_along_dim(slots[..., None], dim=1))
