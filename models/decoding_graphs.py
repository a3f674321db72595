"""A decoding step and its sampling as CUDA graphs that outlast a call, on weights in 16 bits."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from ..kernels.tokens import CLASS_MULTIPLE
from . import fused_step
from .boundaries import ids_and_resets
from .cuda_graph import CudaGraph, refusing_to_wait
from .language_model import LanguageModel, Prediction
from .precision import autocast
from .sampling import Sampler
from .states import State, map_tensors, tensors_of

KEPT_GRAPHS = 4  # each holds a state, and a pool of memory


class Stepper(NamedTuple):
    step: Callable[[], None]  # reads the sampler's tokens into the state, and draws the next
    state: State | None
    sampler: Sampler


class _Predicting(nn.Module):
    """`functional_call` runs only a `forward`."""

    def __init__(self, model: LanguageModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, resets: Tensor, state: State) -> Prediction:
        if fused_step.suits(self.model, len(tokens)):
            return fused_step.predict(self.model, tokens, resets, state)
        return self.model.predict(tokens, resets, state)


class DecodingGraphs:
    def __init__(self, model: LanguageModel, boundary: int | None, dtype: torch.dtype) -> None:
        self.model = model
        self.boundary = boundary
        self.dtype = dtype
        self.idle: dict[Any, Stepper] = {}  # by `_key`, the oldest first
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

    def can_capture(self, state: State, sampler: Sampler) -> bool:
        """Not if a step waits for the GPU or grows its state, which only a trial step shows."""
        if self.model.is_traceable or self._key(state, sampler) in self.idle:
            return True
        tokens = sampler.tokens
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
    def stepping(self, state: State, sampler: Sampler) -> Iterator[Stepper]:
        """It goes on from `state` and `sampler` in copies. No other text gets those meanwhile."""
        key, idle = self._key(state, sampler), self.idle
        stepper = idle.pop(key) if key in idle else self._new(state, sampler)
        _copy(stepper.state or [], state)
        stepper.sampler.take_over(sampler)
        try:
            yield stepper
        except (Exception, KeyboardInterrupt):  # the graph may be half made
            idle = {}
            raise
        finally:
            idle[key] = stepper
            if len(idle) > KEPT_GRAPHS:
                del idle[next(iter(idle))]

    def _key(self, state: State, sampler: Sampler) -> tuple[Any, ...]:
        shapes = [(x.shape, x.dtype) for x in (*tensors_of(state), sampler.tokens)]
        is_fused = fused_step.suits(self.model, len(sampler.tokens))
        modes = self.model.training, torch.is_inference_mode_enabled(), is_fused
        return *shapes, *modes, sampler.sampling

    def _forward(self) -> Callable[[Tensor, State], Prediction]:
        """It does not hold `self`, so a dropped model frees its graphs at once."""
        model, boundary, dtype = _Predicting(self.model), self.boundary, self.dtype
        matrices = {f"model.{name}": w for name, w in self.copies.items() if name != self.head}

        def forward(tokens: Tensor, state: State) -> Prediction:
            with autocast(tokens.device, dtype):
                return functional_call(model, matrices, (*ids_and_resets(tokens, boundary), state))

        return forward

    def _new(self, state: State, sampler: Sampler) -> Stepper:
        state, sampler = map_tensors(torch.clone, state), sampler.clone()
        model, forward, head = self.model, self._forward(), self.copies.get(self.head)

        def logits_of(prediction: Prediction) -> Tensor:
            if head is None:
                return model.logits_of(prediction)
            hidden = prediction.hidden[:, 0].to(head.dtype)
            logits = torch.mm(hidden, head.T, out_dtype=torch.float32)
            return prediction.mixed(logits[:, None, : model.embedding.num_embeddings])

        def step() -> None:
            prediction = forward(sampler.tokens, state)
            _copy(state, prediction.state or [])
            sampler.draw(logits_of(prediction)[:, 0])

        graph = CudaGraph(step)
        if sampler.tokens.is_cuda:  # so that each replay draws other numbers
            graph.graph.register_generator_state(sampler.generator)
        return Stepper(graph, state, sampler)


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
