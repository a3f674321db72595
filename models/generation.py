"""Inference: a chunked prefill of texts of any length, then one decoding step a token."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .decoding_graphs import DecodingGraphs, Step
from .language_model import LanguageModel
from .precision import autocast
from .states import State

PREFILL_TOKENS = 8192  # at a time, over all sequences, so that memory stays bounded
PACKED_TOKENS = 2048  # of several documents in a sequence, since a dense mask costs its square
GRAPH_STEPS = 512  # by which a KV cache grows; each size has a graph of its own


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_k: int | None
    top_p: float | None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, got {self.temperature}")
        if self.top_k is not None and self.top_k < 1:
            raise ValueError(f"top_k must be at least 1, got {self.top_k}")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be more than 0 and at most 1, got {self.top_p}")

    def choose(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        """One token `[B, 1]` for each row of `logits`."""
        if self.temperature == 0:
            return logits.argmax(-1, keepdim=True)
        if not logits.is_mps:  # which has no fp64
            logits = logits.double()
        tokens = None
        if self.top_k or self.top_p:
            logits, tokens = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1]))
        weights = ((logits - logits.amax(-1, keepdim=True)) / self.temperature).softmax(-1)
        if self.top_p:
            weights = weights * (weights.cumsum(-1) - weights < self.top_p)
        chosen = torch.multinomial(weights, 1, generator=generator)
        return chosen if tokens is None else tokens.gather(1, chosen)


@dataclass(frozen=True)
class Decoder:
    """Runs a model over texts of any length, carrying its state from pass to pass."""

    model: LanguageModel
    end_of_text: int
    dtype: torch.dtype

    @property
    def device(self) -> torch.device:
        return self.model.embedding.weight.device

    @property
    def uses_graphs(self) -> bool:
        return self.device.type == "cuda" and self.model.allows_cuda_graphs

    @cached_property
    def graphs(self) -> DecodingGraphs:
        return DecodingGraphs(self.model, self.end_of_text, self.dtype)

    def rows_per_pass(self, length: int) -> int:
        return max(PREFILL_TOKENS // length, 1)

    @torch.no_grad()
    def prefill(self, tokens: Tensor) -> Iterator[tuple[Tensor, State | None]]:
        """The hidden states of `tokens` `[B, T]` chunk by chunk, each with the state after it."""
        if not self.model.has_state:
            yield self._forward(tokens.to(self.device), None)
            return
        state: State | None = self.model.prefill_state(len(tokens))
        for chunk in tokens.split(max(PREFILL_TOKENS // len(tokens), 1), dim=1):
            hidden, state = self._forward(chunk.to(self.device), state)
            yield hidden, state

    def _forward(self, tokens: Tensor, state: State | None) -> tuple[Tensor, State | None]:
        with autocast(self.device, self.dtype):
            return self.model(tokens, tokens == self.end_of_text, state)

    @torch.no_grad()
    def losses(self, tokens: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The loss of each target, `[B, T]`."""
        parts, done = [], 0
        for hidden, _ in self.prefill(torch.from_numpy(tokens)):
            wanted = torch.from_numpy(targets[:, done : done + hidden.shape[1]]).to(self.device)
            done += hidden.shape[1]
            with autocast(self.device, self.dtype):
                weight = self.model.embedding.weight
                parts.append(self.model.cross_entropy(hidden, weight, wanted, "none"))
        return torch.cat(parts, dim=1).cpu().double().numpy()

    @torch.no_grad()
    def document_means(self, documents: Sequence[np.ndarray]) -> Tensor:
        """`[documents, width]` in fp32. The end-of-text token before a document is a part of it."""
        sums = torch.zeros(len(documents), self.model.config.width, device=self.device)
        if not documents:
            return sums
        if len(documents) > 1 and sum(map(len, documents)) > PACKED_TOKENS:
            halves = documents[: len(documents) // 2], documents[len(documents) // 2 :]
            return torch.cat([self.document_means(half) for half in halves])
        packed = np.concatenate([part for ids in documents for part in ([self.end_of_text], ids)])
        bounds = np.cumsum([0, *(1 + len(ids) for ids in documents)])
        offset = 0
        for hidden, _ in self.prefill(torch.from_numpy(packed.astype(np.int64))[None]):
            end = offset + hidden.shape[1]
            first = bounds.searchsorted(offset, "right") - 1  # of the documents in this chunk
            stop = bounds.searchsorted(end)
            edges = torch.from_numpy(bounds[first : stop + 1].clip(offset, end) - offset)
            starts = edges[None, :-1].to(self.device)
            lengths = edges.diff()[None].to(self.device)
            means = self.model.ops.segment_mean(hidden.float(), starts, lengths)
            sums[first:stop] += means[0] * lengths.T
            offset = end
        return sums / torch.from_numpy(np.diff(bounds)).to(self.device)[:, None]

    @torch.no_grad()
    def continuations(
        self, prompts: Sequence[np.ndarray], sampling: Sampling, seed: int
    ) -> Iterator[list[int]]:
        """Without end, the next token of every prompt."""
        # An end-of-text token resets the state, so padding with it on the left changes nothing.
        padded = np.full((len(prompts), 1 + max(map(len, prompts))), self.end_of_text)
        for sequence, prompt in zip(padded, prompts, strict=True):
            sequence[len(sequence) - len(prompt) :] = prompt
        hidden, state = deque(self.prefill(torch.from_numpy(padded)), maxlen=1).pop()  # the last
        logits = self.model.logits(hidden[:, -1].float())
        generator = torch.Generator(self.device).manual_seed(seed)
        del hidden
        if self.uses_graphs:
            self.graphs.refresh()
        length = padded.shape[1]
        while True:
            # A cache grows to a round size, so that prompts of like length share a graph.
            room = GRAPH_STEPS - length % GRAPH_STEPS
            with self._stepping(padded, state, room) as (advance, state):
                for _ in itertools.count() if state is None else range(room):
                    tokens = sampling.choose(logits, generator)
                    if tokens.is_cuda:  # the next step runs while the host takes these tokens
                        fetched = _fetch(tokens[:, 0])
                        logits = advance(tokens)
                        yield fetched()
                    else:
                        yield tokens[:, 0].tolist()
                        logits = advance(tokens)
            length += room

    def _stepping(
        self, prompts: np.ndarray, state: State | None, room: int
    ) -> AbstractContextManager[tuple[Step, State | None]]:
        """A step, and the state that it updates, whose KV caches have `room` for more tokens."""
        if state is None:
            return nullcontext((self._rereading(prompts), None))
        static = self.model.state_for_steps(state, room)
        last = torch.from_numpy(prompts[:, -1:].copy()).to(self.device)
        if self.uses_graphs and self.graphs.can_capture(static, last):
            return self.graphs.stepping(static)

        def step(tokens: Tensor) -> Tensor:
            hidden, after = self._forward(tokens, static)
            static[:] = after or []
            return self.model.logits(hidden[:, -1].float())

        return nullcontext((step, static))

    def _rereading(self, prompts: np.ndarray) -> Step:
        text = [torch.from_numpy(prompts).to(self.device)]

        def step(tokens: Tensor) -> Tensor:
            text.append(tokens)
            return self.model.logits(self._forward(torch.cat(text, dim=1), None)[0][:, -1].float())

        return step


def _fetch(tokens: Tensor) -> Callable[[], list[int]]:
    """Starts a copy to the host. The result waits for it, and for no work queued after it."""
    copy = tokens.to("cpu", non_blocking=True)
    done = torch.cuda.current_stream(tokens.device).record_event()

    def wait() -> list[int]:
        done.synchronize()
        return copy.tolist()

    return wait
