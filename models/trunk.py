"""From tokens to final hidden states. Training, decoding and transformers all run this.

A layer may say what it is through these members:

    initial_state(batch)     a mixer's state before a text; without it, decoding reads all again
    prefill_state(batch)     the same, but it may grow, where `initial_state` has a fixed size
    for_steps(state, steps)  its state as so many decoding steps take it, at a fixed size
    flops(seq_len)           of a token's forward and backward pass; by default 6 a matmul weight
    cuda_graphs = False      it waits for the GPU, or has shapes that depend on data
    fp8 = False              its linear layers stay in bf16; any module inside it may say so too
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..kernels import Ops
from ..kernels.contract import autocast_dtype
from .block import Block
from .check import decodes_alike
from .config import ModelConfig
from .context import Report
from .layers import INIT_STD, AddRMSNorm, has_hooks
from .promises import is_traceable
from .roles import record_roles, set_role
from .states import State

# An embedding reaches the head nearly unchanged at first, so a token's own logit starts at
# width × std, unless `signed_norm` makes its terms cancel. So does the loss, and above 41 the fused
# loss takes its slow path for overflows.
MAX_OWN_LOGIT = 16


def embedding_std(sizes: ModelConfig) -> float:
    if sizes.signed_norm or sizes.embedding_norm:
        return min(INIT_STD, MAX_OWN_LOGIT / sizes.width)
    return INIT_STD


class Reading(NamedTuple):
    hidden: Tensor  # [B, T, width], after the final norm
    state: State | None  # if one came in
    report: Report
    streams: list[Tensor]  # if they were asked for: the residual stream before each block


class Trunk(nn.Module):
    """A base class. It has no `__init__`, so that a transformers model can derive from it too."""

    def add_trunk(self, sizes: ModelConfig, vocab_size: int, ops: Ops) -> None:
        self.sizes = sizes
        self.ops = ops
        self.embedding = nn.Embedding(vocab_size, sizes.width)
        set_role(self.embedding.weight, "embedding")  # type: ignore[arg-type]
        nn.init.normal_(self.embedding.weight, std=embedding_std(sizes))
        if sizes.embedding_norm:
            self.embedding_norm: nn.Module = nn.RMSNorm(sizes.width, 1e-6, elementwise_affine=False)
        else:
            self.embedding_norm = nn.Identity()
        self.blocks = nn.ModuleList(
            Block(sizes, index, vocab_size, ops) for index in range(sizes.layers)
        )
        self.dropout = nn.Dropout(sizes.dropout)
        self.norm = AddRMSNorm(sizes.width, ops=ops, eps=sizes.norm_eps)
        self.activation_checkpointing = False  # keep only each block's inputs, and run it twice
        if sizes.signed_norm:
            nn.init.constant_(self.norm.weight[1::2], -1)
        record_roles(self)

    def read(
        self,
        inputs: Tensor,
        resets: Tensor | None = None,
        state: State | None = None,
        *,
        recompute: bool = False,
        keep_streams: bool = False,
        embedded: Tensor | None = None,
    ) -> Reading:
        """`inputs` are token ids `[B, T]`, or their embeddings `[B, T, width]`.

        `resets` `[B, T]` is true where a document starts; nothing crosses such a boundary.
        `embedded` is what the embedding and its norm make of `inputs`, if the caller has that.
        """
        tokens = None if inputs.is_floating_point() else inputs
        if embedded is None:
            embedded = self.embedding_norm(inputs if tokens is None else self.embedding(tokens))
        x, residual = self._start_stream(embedded)
        if not x.numel():  # no layer need take an empty text
            return Reading(x, state, Report([], []), [])
        recompute = (recompute or self.activation_checkpointing) and torch.is_grad_enabled()
        adds_early = self._may_add_early()

        states, reports, streams = [], [], []
        for index, block in enumerate(self.blocks):
            if keep_streams:
                streams.append(x if residual is None else x + residual)
            before = None if state is None else state[index]
            arguments = (x, residual, tokens, resets, before, adds_early)
            if recompute:
                x, residual, after, report = checkpoint(block, *arguments, use_reentrant=False)
            else:
                x, residual, after, report = block(*arguments)
            states.append(after)
            reports.append(report)
        hidden, _ = self.norm(self.dropout(x), residual)
        return Reading(hidden, None if state is None else states, Report.joined(reports), streams)

    def _may_add_early(self) -> bool:
        """Whether nothing drops or looks at a layer's output before it joins the stream."""
        if not torch.is_grad_enabled() or torch.compiler.is_compiling():
            return False
        modules = [*self.blocks.modules(), self.dropout, self.norm]
        drops = any(isinstance(each, nn.Dropout) and each.training and each.p for each in modules)
        return not drops and not any(map(has_hooks, modules))

    def _start_stream(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The stream keeps the dtype with which it starts. fp16 has too little range for it."""
        in_fp32 = self.sizes.residual_in_fp32
        if x.dtype == torch.float16 or (x.dtype == torch.bfloat16 and in_fp32):
            return x, torch.zeros_like(x, dtype=torch.float32)
        if autocast_dtype(x) == torch.bfloat16 and not in_fp32:
            return x.bfloat16(), None
        return x, None

    def all_layers(self) -> list[Any]:
        return [layer for block in self._blocks() for layer in block.layers()]

    def _blocks(self) -> list[Block]:
        return cast(list[Block], list(self.blocks))

    @property
    def allows_cuda_graphs(self) -> bool:
        return all(getattr(layer, "cuda_graphs", True) for layer in self.all_layers())

    @property
    def is_traceable(self) -> bool:
        return self.ops.are_built_in and all(map(is_traceable, self.all_layers()))

    @functools.cached_property
    def has_state(self) -> bool:
        """Without one that is right, generation must read the whole text again for each token."""
        for block in self._blocks():
            for pair, layer in zip(block.pairs, block.layers(), strict=True):
                if pair.is_mixer and not hasattr(layer, "initial_state"):
                    return False
                if is_traceable(layer):
                    continue
                if not decodes_alike(layer, pair.is_mixer, block.index, self.embedding):
                    return False
        return True

    def initial_state(self, batch: int) -> State:
        """The state to give with the first piece of a text."""
        return self._for_each_mixer(lambda layer, _: layer.initial_state(batch))

    def prefill_state(self, batch: int) -> State:
        """Like `initial_state`, with caches that start empty, which is faster for a prompt."""

        def start(layer: Any, _: None) -> Any:
            return getattr(layer, "prefill_state", layer.initial_state)(batch)

        return self._for_each_mixer(start)

    def state_for_steps(self, state: State, steps: int) -> State:
        """`state` with room for so many more tokens, given one at a time."""

        def with_room(layer: Any, own: Any) -> Any:
            return layer.for_steps(own, steps) if hasattr(layer, "for_steps") else own

        return self._for_each_mixer(with_room, state)

    def _for_each_mixer(self, make: Callable[[Any, Any], Any], state: State | None = None) -> State:
        made = []
        for index, block in enumerate(self._blocks()):
            given = [None] * len(block.pairs) if state is None else state[index]
            entries = zip(block.pairs, block.layers(), given, strict=True)
            made.append(
                tuple(make(layer, own) if pair.is_mixer else None for pair, layer, own in entries)
            )
        return made
