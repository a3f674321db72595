"""Attention to the means of a document's recent chunks, at a cost linear in length.

Chunks are counted from each document's start, so they lie anywhere in a packed sequence. But their
ends are at least `chunk` tokens apart, so the chunk that ends at token `e` can have slot
`e // chunk` to itself. A document's chunks then fill consecutive slots, and a token sees a range of
them. No shape depends on the data, and nothing is gathered.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels import Ops, select
from ...kernels.contract import accumulator
from ..config import ModelConfig
from ..layers import INIT_STD, initialised, linear, output_std
from ..promises import traceable
from ..states import zeros_beside

NO_CHUNK = -(2**62)  # the end of an empty slot: before every document
QUERY_BLOCK = 256  # tokens that share one slice of the slots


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
        head_dim: int = 64,
        chunk: int = 16,
        window: int = 64,
        recency: float = 0.0,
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

    @classmethod
    def from_config(cls, config: ModelConfig, *, ops: Ops) -> "PooledHeads":
        layer = cls(
            config.width,
            head_dim=config.pooled_head_dim,
            chunk=config.pooled_chunk,
            window=config.pooled_window,
            recency=config.pooled_recency,
            ops=ops,
            out_std=output_std(config),
        )
        return initialised(layer, config, output=layer.out)

    def flops(self, seq_len: int) -> float:
        """Keys and values are projected once a chunk. The attention to them is not counted."""
        return 6 * self.width**2 * (2 + 2 / self.chunk)

    def initial_state(self, batch: int) -> PooledState:
        weight = self.query.weight
        return PooledState(
            zeros_beside(weight, batch, dtype=torch.int64),
            zeros_beside(weight, batch, self.width),
            zeros_beside(weight, batch, self.window, 2 * self.width),
        )

    @traceable
    def forward(
        self, x: Tensor, resets: Tensor | None = None, state: PooledState | None = None
    ) -> tuple[Tensor, PooledState | None]:
        """`x` is `[B, T, width]` and `resets` marks document starts. A state in gives one out."""
        batch, length, _ = x.shape

        # Times are relative to this call: what came before it, in a carried state, is negative.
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
        y = self.out(self._attend(queries, slots, first, stop).flatten(2))
        return y, None if state is None else self._next_state(state, x, memory, position[:, -1] + 1)

    def _attend(self, queries: Tensor, slots: Tensor, first: Tensor, stop: Tensor) -> Tensor:
        """Token `t` attends to an empty slot, and to the slots from `first[t]` up to `stop[t]`.

        `queries` is `[B, T, heads, dim]`, and `slots` `[B, window + ⌈T/chunk⌉, 2, heads, dim]`
        holds keys and values. Token `t` sees at most slots `t // chunk` to `t // chunk + window`,
        so a block of queries reads one band of slots, whose size does not grow with `T`.
        """
        length = queries.shape[1]
        chunks_per_block = min(max(QUERY_BLOCK // self.chunk, 1), slots.shape[1] - self.window)
        block = chunks_per_block * self.chunk
        band = self.window + chunks_per_block
        if padding := -length % block:
            queries = F.pad(queries, (0, 0, 0, 0, 0, padding))
            slots = F.pad(slots, (0, 0, 0, 0, 0, 0, 0, padding // self.chunk))
            first, stop = F.pad(first, (0, padding)), F.pad(stop, (0, padding))
        blocks = queries.shape[1] // block

        # Slots of zeros round the band up for the matmuls. The first of them is the empty slot.
        zero_slots = 16 - band % 16
        in_band = torch.arange(band + zero_slots, device=queries.device)
        band_start = chunks_per_block * torch.arange(blocks, device=queries.device)
        slot = band_start[:, None, None, None] + in_band
        first, stop = (bound.unflatten(1, (blocks, 1, block, 1)) for bound in (first, stop))
        visible = ((slot >= first) & (slot < stop)) | (in_band == band)

        def bands(x: Tensor) -> Tensor:  # to [B, blocks, heads, band + zero_slots, dim]
            return F.pad(x.unfold(1, band, chunks_per_block).mT, (0, 0, 0, zero_slots))

        keys, values = slots.unbind(2)
        queries = queries.unflatten(1, (blocks, block)).transpose(2, 3)
        scores = queries @ bands(keys * self.head_dim**-0.5).mT
        if self.recency:
            ages = torch.where(in_band < band, stop - 1 - slot, 0)
            scores = self._lower_by_age(scores, ages)
        weights = self.ops.softmax(scores, -1, mask=visible)
        y = (weights @ bands(values)).transpose(2, 3).flatten(1, 2)
        return y[:, :length]

    def _lower_by_age(self, scores: Tensor, ages: Tensor) -> Tensor:
        """In head `h`, a score falls by `recency / 256^(h/heads)` for each later visible slot."""
        heads = self.width // self.head_dim
        head = torch.arange(heads, device=scores.device, dtype=accumulator(scores.dtype))
        slopes = (self.recency * 256 ** (-head / heads)).to(scores.dtype)
        return torch.addcmul(scores, slopes[:, None, None], ages.to(scores.dtype), value=-1)

    def _keys_and_values(self, x: Tensor, ends: Tensor, state: PooledState | None) -> Tensor:
        """Keys and values `[B, window + slots, 2 * width]` of the carried chunks and the new."""
        starts = ends - (self.chunk - 1)
        means = self.ops.segment_mean(x, starts, torch.full_like(starts, self.chunk))
        if state is None:
            return F.pad(self.key_value(means), (0, 0, self.window, 0))
        # The first chunk may have begun before this call.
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
