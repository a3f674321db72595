"""A block: layers on the residual stream, each behind a norm."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from ..kernels import Ops
from ..kernels.fp8 import Added, Written
from .config import ModelConfig
from .context import Context, Report, takes_context
from .layers import AddRMSNorm, fp8_sites, has_hooks
from .mixers.pooled_index import IndexedHeads
from .mixers.pooled_means import PooledHeads
from .mixers.token_shift import TokenShift
from .promises import input_projection
from .registry import Choice
from .states import BlockState

POOLED_HEADS = {"index": IndexedHeads.from_config, "means": PooledHeads.from_config}


def layers_of_block(
    config: ModelConfig, index: int, vocab_size: int, ops: Ops
) -> dict[str, nn.Module]:
    """In their order, under the names by which weights and adapters are stored."""
    mixer = Choice.mixer(config.mixers[index % len(config.mixers)], config)
    mlp = Choice.mlp(config.mlps[index % len(config.mlps)], config)
    has_heads = index + 1 in config.pooled_blocks()

    layers: dict[str, nn.Module] = {}
    if config.token_shift and index == 0:
        layers["shift"] = TokenShift(config.width)
    if has_heads and config.pooled_kind == "index" and mixer.name == "recurrence":
        layers["mixer"] = IndexedHeads.from_config(config, ops=ops)  # in the recurrence's place
    else:
        name = "recurrence" if mixer.name == "recurrence" else "mixer"
        layers[name] = mixer.build(config, vocab_size, ops)
        if has_heads:
            layers["pooled"] = POOLED_HEADS[config.pooled_kind](config, ops=ops)
    layers["mlp"] = mlp.build(config, vocab_size, ops)
    return layers


class Pair(NamedTuple):
    """A norm and its layer, by name, since peft and users replace a block's modules."""

    norm: str
    layer: str
    is_mixer: bool  # it takes `resets` and a state, and returns a state
    takes_context: bool


class Block(nn.Module):
    """Takes and returns the stream as `x + residual`: each add is left to the norm after it.

    With `adds_early`, a layer's last matmul may do the add, which leaves no `residual`.
    """

    def __init__(self, config: ModelConfig, index: int, vocab_size: int, ops: Ops) -> None:
        super().__init__()
        self.index = index
        self.dropout = nn.Dropout(config.dropout)
        self.pairs: list[Pair] = []
        for name, layer in layers_of_block(config, index, vocab_size, ops).items():
            pair = Pair(f"{name}_norm", name, name != "mlp", takes_context(layer))
            self.add_module(pair.norm, AddRMSNorm(config.width, ops=ops, eps=config.norm_eps))
            self.add_module(pair.layer, layer)
            self.pairs.append(pair)

    def layers(self) -> list[Any]:
        return [getattr(self, pair.layer) for pair in self.pairs]

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        tokens: Tensor | None,
        resets: Tensor | None,
        state: BlockState | None,
        adds_early: bool = False,
    ) -> tuple[Tensor, Tensor | None, BlockState, Report]:
        # Its own, so that the second run of activation checkpointing reports to nobody.
        context = Context(tokens, resets, self.index, x.device)
        states = []
        for place, pair in enumerate(self.pairs):
            norm, layer = getattr(self, pair.norm), getattr(self, pair.layer)
            normed, residual = norm(self.dropout(x), residual, _fp8_input_site(norm, layer))
            if adds_early and isinstance(normed, Written):
                normed = normed._replace(stream=residual)
            extra = {"context": context} if pair.takes_context else {}
            if pair.is_mixer:
                x, after = layer(normed, resets, None if state is None else state[place], **extra)
            else:
                x, after = layer(normed, **extra), None
            if isinstance(x, Added):
                x, residual = x.stream, None
            x = x.to(normed.dtype)  # a result in fp32 would widen the stream
            states.append(after)
        return x, residual, tuple(states), context.report


def _fp8_input_site(norm: nn.Module, layer: nn.Module) -> Tensor | None:
    """Where the norm may cast the layer's input, if nothing but an fp8 projection will see that."""
    projection = input_projection(layer)
    if projection is None or has_hooks(norm) or has_hooks(layer):
        return None
    sites = fp8_sites(projection)
    return None if sites is None else sites.input
