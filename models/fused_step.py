"""A decoding step of one or two sequences, in two launches for an MLP or a recurrence.

Such a step is bound by its launches. So each norm and residual add runs inside the projection
beside it, and the modules' own `forward` is not called. A model with a plugin, a hook, an adapter
or a patch therefore does not come here: it steps through `LanguageModel.predict`.
"""

from typing import Any

from torch import Tensor, nn

from ..kernels.rotary import Norm
from ..kernels.steps import MAX_ROWS
from .block import Block
from .fp8 import Fp8Linear
from .language_model import LanguageModel, Prediction
from .layers import AddRMSNorm, SwiGLUMLP, has_hooks
from .mixers.attention import Attention
from .mixers.llama import LlamaAttention
from .mixers.pooled_index import IndexedHeads
from .mixers.pooled_means import PooledHeads
from .mixers.recurrence import Recurrence
from .mixers.token_shift import TokenShift
from .states import BlockState, State

FUSED = (SwiGLUMLP, Recurrence, IndexedHeads, Attention, LlamaAttention)
CALLED = (TokenShift, PooledHeads)  # mixers that run as they are, between the fused layers
MODULES = (Block, AddRMSNorm, *FUSED, *CALLED, nn.Linear, Fp8Linear, nn.Dropout)
# The code that this file stands in for, as it was before a plugin could patch it.
FORWARDS: dict[type, Any] = {kind: kind.forward for kind in MODULES}
METHODS = {"predict": LanguageModel.predict, "read": LanguageModel.read}


def suits(model: LanguageModel, batch: int) -> bool:
    drops_out = model.training and model.config.dropout > 0
    if batch > MAX_ROWS or drops_out or set(model.ops.backends.values()) != {"fused"}:
        return False
    if not all(_runs(getattr(model, name), own) for name, own in METHODS.items()):
        return False
    return all(_is_as_built(module) for block in model.blocks for module in block.modules())


def _runs(method: Any, function: Any) -> bool:
    return function is not None and getattr(method, "__func__", None) is function


def _is_as_built(module: nn.Module) -> bool:
    return _runs(module.forward, FORWARDS.get(type(module))) and not has_hooks(module)


def predict(model: LanguageModel, tokens: Tensor, resets: Tensor, state: State) -> Prediction:
    """`model.predict` of `tokens` `[B, 1]`. It may change its `state_for_steps` in place."""
    stream = model.embedding_norm(model.embedding(tokens))[:, 0]  # it stays in fp32
    after = list(state)
    for index, block in enumerate(model.blocks):
        stream, after[index] = _through(block, stream, resets, state[index])
    hidden, _ = model.norm(stream[:, None])
    if model.pointer is None:
        return Prediction(hidden, after, None)
    candidates, _ = model.pointer.read(hidden, tokens, resets, state[-1][0])
    return Prediction(hidden, after, candidates)


def _through(
    block: Any, stream: Tensor, resets: Tensor, state: BlockState
) -> tuple[Tensor, BlockState]:
    after = list(state)
    for place, pair in enumerate(block.pairs):
        norm, layer = getattr(block, pair.norm), getattr(block, pair.layer)
        if type(layer) in FUSED:
            given = stream, Norm(norm.weight, norm.eps), resets, state[place]
            inner, out = _up_to_its_output(layer, *given)
            stream = layer.ops.step_linear(inner, out.weight, out.bias, residual=stream)
        else:
            y, after[place] = layer(norm(stream[:, None])[0], resets, state[place])
            stream = stream + y[:, 0]
    return stream, tuple(after)


def _up_to_its_output(
    layer: Any, x: Tensor, norm: Norm, resets: Tensor, state: Any
) -> tuple[Tensor, nn.Linear]:
    """What `layer` gives to its last projection, and that projection."""
    ops = layer.ops
    if isinstance(layer, SwiGLUMLP):
        return ops.step_linear(x, layer.up.weight, norm=norm, swiglu=True), layer.down
    if isinstance(layer, Recurrence):
        weights = layer.project.weight, layer.gate_bias
        readout = layer.output_gate, layer.state_shift
        return ops.step_recurrence(x, norm, *weights, state, resets, *readout), layer.out
    packed = ops.step_linear(x, layer.project.weight, layer.project.bias, norm=norm)
    y = layer.step(packed.view(len(x), 1, -1, layer.head_dim), resets, state)
    return y.flatten(1), layer.out
