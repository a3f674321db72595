"""Inference: a chunked prefill of texts of any length, then one decoding step a token."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ..kernels.tokens import IGNORED
from .boundaries import ids_and_resets
from .decoding_graphs import DecodingGraphs, Stepper
from .language_model import LanguageModel, Prediction
from .precision import autocast
from .sampling import Sampler, Sampling
from .states import State
from .trunk import Reading, Trunk

PREFILL_TOKENS = 8192  # at a time, over all sequences, so that memory stays bounded
PACKED_TOKENS = 2048  # of several documents in a sequence, since a dense mask costs its square
GRAPH_STEPS = 512  # by which a KV cache grows; each size has a graph of its own
LOGIT_TOKENS = 1024  # whose logits are held at a time

Result = TypeVar("Result", Reading, Prediction)


@dataclass(frozen=True)
class Decoder:
    """Runs a model over texts of any length, carrying its state from pass to pass.

    It puts the token `boundary` before each document or prompt. Where that is None, they come
    with their first token marked, as `boundaries.py` describes.
    """

    model: LanguageModel
    boundary: int | None
    dtype: torch.dtype

    @property
    def device(self) -> torch.device:
        return self.model.embedding.weight.device

    @property
    def uses_graphs(self) -> bool:
        return self.device.type == "cuda" and self.model.allows_cuda_graphs

    @cached_property
    def graphs(self) -> DecodingGraphs:
        return DecodingGraphs(self.model, self.boundary, self.dtype)

    def rows_per_pass(self, length: int) -> int:
        return max(PREFILL_TOKENS // length, 1)

    def prefill(self, tokens: Tensor) -> Iterator[Prediction]:
        """`tokens` `[B, T]` chunk by chunk, each with the state after it."""
        state = self.model.prefill_state(len(tokens)) if self.model.has_state else None
        return self._in_chunks(self.model.predict, tokens, state)

    def _trunk_readings(self, tokens: Tensor) -> Iterator[Reading]:
        """Like `prefill`, without the pointer."""
        state = Trunk.prefill_state(self.model, len(tokens)) if self.model.has_state else None
        return self._in_chunks(self.model.read, tokens, state)

    @torch.no_grad()
    def _in_chunks(
        self, read: Callable[..., Result], tokens: Tensor, state: State | None
    ) -> Iterator[Result]:
        """Without a state, the whole is one chunk."""
        size = tokens.shape[1] if state is None else PREFILL_TOKENS // len(tokens)
        for chunk in tokens.split(max(size, 1), dim=1):
            result = self._run(read, chunk.to(self.device), state)
            state = result.state
            yield result

    def _run(self, read: Callable[..., Result], tokens: Tensor, state: State | None) -> Result:
        with autocast(self.device, self.dtype):
            return read(*ids_and_resets(tokens, self.boundary), state)

    def _with_boundary(self, ids: np.ndarray) -> np.ndarray:
        if self.boundary is None:
            return ids
        return np.concatenate([[self.boundary], ids]).astype(np.int64)

    def _with_targets(
        self, tokens: np.ndarray, targets: np.ndarray
    ) -> Iterator[tuple[Prediction, Tensor]]:
        done = 0
        for prediction in self.prefill(torch.from_numpy(tokens)):
            stop = done + prediction.hidden.shape[1]
            yield prediction, torch.from_numpy(targets[:, done:stop]).to(self.device)
            done = stop

    @torch.no_grad()
    def losses(self, tokens: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The loss of each target, `[B, T]`."""
        parts = []
        for prediction, wanted in self._with_targets(tokens, targets):
            with autocast(self.device, self.dtype):
                parts.append(self.model.losses_of(prediction, wanted))
        return torch.cat(parts, dim=1).cpu().double().numpy()

    @torch.no_grad()
    def likelihoods(self, tokens: np.ndarray, targets: np.ndarray) -> list[tuple[float, bool]]:
        """For each sequence, its targets' log-probability, and whether each is the likeliest."""
        totals = torch.zeros(len(tokens), dtype=torch.float64)
        all_greedy = torch.ones(len(tokens), dtype=torch.bool)
        for prediction, wanted in self._with_targets(tokens, targets):
            is_scored = wanted != IGNORED
            most = int(is_scored.sum(1).max())
            if not most:
                continue
            scored_first = is_scored.byte().argsort(dim=1, descending=True, stable=True)[:, :most]
            for positions in scored_first.split(max(LOGIT_TOKENS // len(tokens), 1), dim=1):
                own = wanted.gather(1, positions)
                logits = self.model.logits_of(prediction, positions)
                nats = self.model.ops.cross_entropy(logits, own, reduction="none")
                totals -= nats.cpu().double().sum(1)
                all_greedy &= ((logits.argmax(2) == own) | (own == IGNORED)).all(1).cpu()
        return list(zip(totals.tolist(), all_greedy.tolist(), strict=True))

    @torch.no_grad()
    def document_means(self, documents: Sequence[np.ndarray]) -> Tensor:
        """`[documents, width]` in fp32. The end-of-text token before a document is a part of it."""
        sums = torch.zeros(len(documents), self.model.config.width, device=self.device)
        if not documents:
            return sums
        if len(documents) > 1 and sum(map(len, documents)) > PACKED_TOKENS:
            halves = documents[: len(documents) // 2], documents[len(documents) // 2 :]
            return torch.cat([self.document_means(half) for half in halves])
        documents = [self._with_boundary(ids) for ids in documents]
        packed = np.concatenate(documents)
        bounds = np.cumsum([0, *map(len, documents)])
        offset = 0
        for reading in self._trunk_readings(torch.from_numpy(packed)[None]):
            hidden = reading.hidden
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
        prompts = [self._with_boundary(ids) for ids in prompts]
        length = max(map(len, prompts))
        # A prompt's first token resets the state, so copies of it on the left change nothing.
        padded = np.stack([np.pad(ids, (length - len(ids), 0), "edge") for ids in prompts])
        last = deque(self.prefill(torch.from_numpy(padded)), maxlen=1).pop()
        logits, state = self.model.last_logits(last), last.state
        ids, _ = ids_and_resets(torch.from_numpy(padded).to(self.device), self.boundary)
        sampler = Sampler.after(ids, sampling, seed, logits.shape[1])
        sampler.draw(logits)
        del last
        if self.uses_graphs:
            self.graphs.refresh()
        while True:
            # A cache grows to a round size, so that prompts of like length share a graph.
            room = GRAPH_STEPS - length % GRAPH_STEPS
            with self._stepping(padded, state, sampler, room) as (step, state, sampler):
                for _ in itertools.count() if state is None else range(room):
                    if sampler.tokens.is_cuda:  # the next step runs while the host takes these
                        fetched = _fetch(sampler.tokens[:, 0])
                        step()
                        yield fetched()
                    else:
                        yield sampler.tokens[:, 0].tolist()
                        step()
            length += room

    def _stepping(
        self, prompts: np.ndarray, state: State | None, sampler: Sampler, room: int
    ) -> AbstractContextManager[Stepper]:
        """Its KV caches have `room` for so many more tokens."""
        if state is None:
            return nullcontext(self._rereading(prompts, sampler))
        static = self.model.state_for_steps(state, room)
        if self.uses_graphs and self.graphs.can_capture(static, sampler):
            return self.graphs.stepping(static, sampler)

        def step() -> None:
            prediction = self._run(self.model.predict, sampler.tokens.clone(), static)
            static[:] = prediction.state or []
            sampler.draw(self.model.logits_of(prediction)[:, 0])

        return nullcontext(Stepper(step, static, sampler))

    def _rereading(self, prompts: np.ndarray, sampler: Sampler) -> Stepper:
        text = [torch.from_numpy(prompts).to(self.device)]

        def step() -> None:
            text.append(sampler.tokens.clone())
            prediction = self._run(self.model.predict, torch.cat(text, dim=1), None)
            sampler.draw(self.model.last_logits(prediction))

        return Stepper(step, None, sampler)


def _fetch(tokens: Tensor) -> Callable[[], list[int]]:
    """Starts a copy to the host. The result waits for it, and for no work queued after it."""
    copy = tokens.to("cpu", non_blocking=True)
    done = torch.cuda.current_stream(tokens.device).record_event()

    def wait() -> list[int]:
        done.synchronize()
        return copy.tolist()

    return wait
