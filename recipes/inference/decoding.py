"""Generation: a parallel pass over the prompts, then one step a token on a state of fixed size."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ...models.language_model import BlockState
from ..graphs import Replayed
from ..training.objective import Objective

PIECE = 8192  # tokens a pass, over all rows, so that memory does not grow with a text's length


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
        logits, tokens = logits.double(), None
        if self.top_k or self.top_p:
            logits, tokens = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1]))
        weights = ((logits - logits.amax(-1, keepdim=True)) / self.temperature).softmax(-1)
        if self.top_p:
            weights = weights * (weights.cumsum(-1) - weights < self.top_p)
        chosen = torch.multinomial(weights, 1, generator=generator)
        return chosen if tokens is None else tokens.gather(1, chosen)


@torch.no_grad()
def read(
    objective: Objective, tokens: Tensor, state: list[BlockState] | None = None
) -> Iterator[tuple[Tensor, list[BlockState] | None]]:
    """The hidden states of `tokens` `[B, T]` a piece at a time, each with the state after it."""
    state = state or objective.model.initial_state(len(tokens))
    for piece in tokens.split(max(PIECE // len(tokens), 1), dim=1):
        piece = piece.to(objective.device)
        with objective.autocast():
            hidden, state = objective.model(piece, piece == objective.end_of_text, state)
        yield hidden, state


@torch.no_grad()
def continuations(
    objective: Objective, prompts: Sequence[np.ndarray], sampling: Sampling, seed: int
) -> Iterator[list[int]]:
    """Without end, the next token of every prompt."""
    # An end-of-text token resets the state, so padding with it on the left changes nothing.
    rows = np.full((len(prompts), 1 + max(map(len, prompts))), objective.end_of_text)
    for row, prompt in zip(rows, prompts, strict=True):
        row[len(row) - len(prompt) :] = prompt
    ((hidden, state),) = deque(read(objective, torch.from_numpy(rows)), maxlen=1)
    state = tree_map_only(Tensor, torch.clone, state)  # which `step` then updates in place

    def step(tokens: Tensor) -> Tensor:
        ((hidden, after),) = read(objective, tokens, state)
        for old, new in zip(tree_leaves(state), tree_leaves(after), strict=True):
            if old is not None:
                old.copy_(new)
        return objective.model.logits(hidden[:, -1].float())

    advance = Replayed(step) if objective.device.type == "cuda" else step
    generator = torch.Generator(objective.device).manual_seed(seed)
    logits = objective.model.logits(hidden[:, -1].float())
    del hidden
    while True:
        tokens = sampling.choose(logits, generator)
        yield tokens[:, 0].tolist()
        logits = advance(tokens)
