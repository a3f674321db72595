"""The decoding step as CUDA graphs that outlast a call, on copies of the weights in 16 bits."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call
from torch.utils._pytree import tree_leaves, tree_map_only

from ..kernels.tokens import CLASS_MULTIPLE
from .block import BlockState
from .cuda_graph import CudaGraph
from .language_model import LanguageModel
from .precision import autocast

KEPT_GRAPHS = 4  # each holds a state, and a pool of memory

State = list[BlockState]
Step = Callable[[Tensor], Tensor]  # from the next tokens `[B, 1]` to the logits after them


class DecodingGraphs:
    def __init__(self, model: LanguageModel, end_of_text: int, dtype: torch.dtype) -> None:
        self.model, self.end_of_text, self.dtype = model, end_of_text, dtype
        self.idle: dict[Any, tuple[Step, State]] = {}  # by the state's shapes, the oldest first
        self.copies: dict[str, Tensor] = {}
        self.addresses: list[int] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self.end_of_text, self.dtype)  # a graph cannot be copied

    def refresh(self) -> None:
        """The weights may have changed since the last call, or moved."""
        weights = dict(self.model.named_parameters())
        if (addresses := [weight.data_ptr() for weight in weights.values()]) != self.addresses:
            self.idle, self.addresses = {}, addresses
            self.copies = self._buffers(weights) if self.dtype.itemsize == 2 else {}
        for name, copy in self.copies.items():
            copy[: len(weights[name])] = weights[name]

    @torch.inference_mode(False)
    def _buffers(self, weights: dict[str, Any]) -> dict[str, Tensor]:
        matrices = {n: w for n, w in weights.items() if w.ndim == 2 and n.startswith("blocks.")}
        buffers = {name: torch.empty_like(w, dtype=self.dtype) for name, w in matrices.items()}
        head = weights["embedding.weight"]
        shape = len(head) + -len(head) % CLASS_MULTIPLE, head.shape[1]
        return buffers | {"embedding.weight": head.new_zeros(shape, dtype=self.dtype)}

    @contextlib.contextmanager
    def stepping(self, state: State) -> Iterator[tuple[Step, State]]:
        """A step, and the copy of `state` that it updates. No other text gets them meanwhile."""
        shapes = [(leaf.shape, leaf.dtype) for leaf in _tensors(state)]
        key, idle = (*shapes, self.model.training, torch.is_inference_mode_enabled()), self.idle
        step, own = idle.pop(key) if key in idle else self._new(state)
        torch._foreach_copy_(_tensors(own), _tensors(state))
        try:
            yield step, own
        except (Exception, KeyboardInterrupt):  # the graph may be half made
            idle = {}
            raise
        finally:
            idle[key] = step, own
            if len(idle) > KEPT_GRAPHS:
                del idle[next(iter(idle))]

    def _new(self, like: State) -> tuple[Step, State]:
        state = tree_map_only(Tensor, torch.clone, like)
        model, end_of_text, dtype = self.model, self.end_of_text, self.dtype
        matrices = dict(self.copies)
        head = matrices.pop("embedding.weight", None)

        def step(tokens: Tensor) -> Tensor:
            with autocast(tokens.device, dtype):
                inputs = tokens, tokens == end_of_text, state
                hidden, after = functional_call(model, matrices, inputs)
            _update(state, after)
            if head is None:
                return model.logits(hidden[:, -1].float())
            logits = torch.mm(hidden[:, -1].to(dtype), head.T, out_dtype=torch.float32)
            return logits[:, : len(model.embedding.weight)]

        return CudaGraph(step), state


def _update(state: State, after: State) -> None:
    """One launch for each dtype, and none for what the step has changed in place."""
    pairs = [(a, b) for a, b in zip(_tensors(state), _tensors(after), strict=True) if a is not b]
    for dtype in {old.dtype for old, _ in pairs}:
        olds, news = zip(*(pair for pair in pairs if pair[0].dtype == dtype), strict=True)
        torch._foreach_copy_(olds, news)


def _tensors(state: State) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(state) if leaf is not None]
