"""The decoding step as CUDA graphs that outlast a call, on copies of the weights in 16 bits."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from ..kernels.tokens import CLASS_MULTIPLE
from .boundaries import ids_and_resets
from .cuda_graph import CudaGraph, refusing_to_wait
from .language_model import LanguageModel, Prediction
from .precision import autocast
from .states import State, map_tensors, tensors_of

KEPT_GRAPHS = 4  # each holds a state, and a pool of memory

Step = Callable[[Tensor], Tensor]  # from the next tokens `[B, 1]` to the logits after them


class _Predicting(nn.Module):
    """`functional_call` runs only a `forward`."""

    def __init__(self, model: LanguageModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, resets: Tensor, state: State) -> Prediction:
        return self.model.predict(tokens, resets, state)


class DecodingGraphs:
    def __init__(self, model: LanguageModel, boundary: int | None, dtype: torch.dtype) -> None:
        self.model = model
        self.boundary = boundary
        self.dtype = dtype
        self.idle: dict[Any, tuple[Step, State]] = {}  # by the state's shapes, the oldest first
        self.copies: dict[str, Tensor] = {}
        self.addresses: list[int] = []
        self.head = "embedding.weight" if model.config.tied_head else "lm_head.weight"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self.boundary, self.dtype)  # a graph cannot be copied

    def refresh(self) -> None:
        """The weights may have changed since the last call, or moved."""
        weights = dict(self.model.named_parameters())
        addresses = [weight.data_ptr() for weight in weights.values()]
        if addresses != self.addresses:
            self.idle = {}
            self.addresses = addresses
            self.copies = self._buffers(weights) if self.dtype.itemsize == 2 else {}
        for name, copy in self.copies.items():
            copy[: len(weights[name])] = weights[name]

    @torch.inference_mode(False)
    def _buffers(self, weights: dict[str, Any]) -> dict[str, Tensor]:
        """For the weights that autocast would otherwise cast again in every step."""
        buffers = {}
        for name, module in self.model.named_modules():
            is_read = name.startswith(("blocks.", "pointer."))
            if is_read and type(module) is nn.Linear and f"{name}.weight" in weights:
                buffers[f"{name}.weight"] = torch.empty_like(module.weight, dtype=self.dtype)
        classes, width = weights[self.head].shape
        padded = classes + -classes % CLASS_MULTIPLE
        return buffers | {self.head: weights[self.head].new_zeros(padded, width, dtype=self.dtype)}

    def can_capture(self, state: State, tokens: Tensor) -> bool:
        """Not if a step waits for the GPU or grows its state, which only a trial step shows."""
        if self.model.is_traceable or self._key(state) in self.idle:
            return True
        try:
            with refusing_to_wait(tokens.device):
                after = self._forward()(tokens, map_tensors(torch.clone, state)).state
        except RuntimeError:  # a real fault shows again without the graph
            return False
        layouts = [map_tensors(lambda x: (x.shape, x.device), each) for each in (state, after)]
        return layouts[0] == layouts[1] and all(
            x.device == tokens.device for x in tensors_of(after)
        )

    @contextlib.contextmanager
    def stepping(self, state: State) -> Iterator[tuple[Step, State]]:
        """A step, and the copy of `state` that it updates. No other text gets them meanwhile."""
        key, idle = self._key(state), self.idle
        step, own = idle.pop(key) if key in idle else self._new(state)
        _copy(own, state)
        try:
            yield step, own
        except (Exception, KeyboardInterrupt):  # the graph may be half made
            idle = {}
            raise
        finally:
            idle[key] = step, own
            if len(idle) > KEPT_GRAPHS:
                del idle[next(iter(idle))]

    def _key(self, state: State) -> tuple[Any, ...]:
        shapes = [(tensor.shape, tensor.dtype) for tensor in tensors_of(state)]
        return *shapes, self.model.training, torch.is_inference_mode_enabled()

    def _forward(self) -> Callable[[Tensor, State], Prediction]:
        """It does not hold `self`, so a dropped model frees its graphs at once."""
        model, boundary, dtype = _Predicting(self.model), self.boundary, self.dtype
        matrices = {f"model.{name}": w for name, w in self.copies.items() if name != self.head}

        def forward(tokens: Tensor, state: State) -> Prediction:
            with autocast(tokens.device, dtype):
                return functional_call(model, matrices, (*ids_and_resets(tokens, boundary), state))

        return forward

    def _new(self, like: State) -> tuple[Step, State]:
        state = map_tensors(torch.clone, like)
        model, forward, head = self.model, self._forward(), self.copies.get(self.head)

        def step(tokens: Tensor) -> Tensor:
            prediction = forward(tokens, state)
            _copy(state, prediction.state or [])
            if head is None:
                return model.logits_of(prediction)[:, 0]
            hidden = prediction.hidden[:, 0].to(head.dtype)
            logits = torch.mm(hidden, head.T, out_dtype=torch.float32)
            return prediction.mixed(logits[:, None, : model.embedding.num_embeddings])[:, 0]

        return CudaGraph(step), state


def _copy(state: State, source: State) -> None:
    """One launch for each dtype, and none for what a step has changed in place."""
    olds, news = tensors_of(state), tensors_of(source)
    # A new entry may be an old one in another place, which must be read before it is written.
    overwritten = {old.untyped_storage().data_ptr() for old in olds}
    by_dtype: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
    for old, new in zip(olds, news, strict=True):
        if old is not new:
            targets, sources = by_dtype.setdefault(old.dtype, ([], []))
            targets.append(old)
            is_alias = new.untyped_storage().data_ptr() in overwritten
            sources.append(new.clone() if is_alias else new)
    for targets, sources in by_dtype.values():
        torch._foreach_copy_(targets, sources)
