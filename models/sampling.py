"""How the next token is drawn from its logits. Nothing here waits for the GPU."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    """The options mean what they do in transformers, and apply in the same order."""

    temperature: float
    top_k: int | None
    top_p: float | None
    min_p: float | None = None
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, got {self.temperature}")
        if self.top_k is not None and self.top_k < 1:
            raise ValueError(f"top_k must be at least 1, got {self.top_k}")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be more than 0 and at most 1, got {self.top_p}")
        if self.min_p is not None and not 0 <= self.min_p <= 1:
            raise ValueError(f"min_p must be from 0 to 1, got {self.min_p}")
        if not 0 < self.repetition_penalty < math.inf:
            raise ValueError(
                f"repetition_penalty must be more than 0, got {self.repetition_penalty}"
            )

    def penalised(self, logits: Tensor, is_seen: Tensor) -> Tensor:
        """`is_seen` `[B, vocabulary]` is true for the tokens of each text so far."""
        logits, penalty = logits.float(), self.repetition_penalty
        lowered = torch.where(logits < 0, logits * penalty, logits / penalty)
        return torch.where(is_seen, lowered, logits)

    def choose(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        """One token `[B, 1]` for each row of `logits`."""
        if self.temperature == 0:
            return logits.argmax(-1, keepdim=True)
        tokens = None
        if self.top_k or self.top_p:
            logits, tokens = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1]))
        largest = logits.amax(-1, keepdim=True)
        if not logits.is_mps:  # which has no fp64
            largest = largest.double()
        weights = ((logits - largest) / self.temperature).exp()  # 1 for the likeliest
        if self.top_p:
            before = weights.cumsum(-1) - weights
            weights = weights * (before < self.top_p * weights.sum(-1, keepdim=True))
        if self.min_p:
            weights = weights * (weights >= self.min_p)
        # As `torch.multinomial` draws, but without its checks and the softmax that it needs.
        noise = torch.empty_like(weights).exponential_(generator=generator)
        chosen = (weights / noise).argmax(-1, keepdim=True)
        return chosen if tokens is None else tokens.gather(1, chosen)


@dataclass(frozen=True)
class Sampler:
    """Draws the next token of each text, step after step. It changes in place, as a graph needs."""

    sampling: Sampling
    generator: torch.Generator
    tokens: Tensor  # [B, 1], the last of each text
    is_seen: Tensor | None  # [B, vocabulary], under a repetition penalty

    @classmethod
    def after(cls, prompts: Tensor, sampling: Sampling, seed: int, vocab_size: int) -> "Sampler":
        is_seen = None
        if sampling.repetition_penalty != 1:
            is_seen = prompts.new_zeros(len(prompts), vocab_size, dtype=torch.bool)
            is_seen.scatter_(1, prompts, True)
        generator = torch.Generator(prompts.device).manual_seed(seed)
        return cls(sampling, generator, prompts[:, -1:].clone(), is_seen)

    def draw(self, logits: Tensor) -> None:
        if self.is_seen is not None:
            logits = self.sampling.penalised(logits, self.is_seen)
        self.tokens.copy_(self.sampling.choose(logits, self.generator))
        if self.is_seen is not None:
            self.is_seen.scatter_(1, self.tokens, True)

    def clone(self) -> "Sampler":
        generator = torch.Generator(self.tokens.device).set_state(self.generator.get_state())
        is_seen = None if self.is_seen is None else self.is_seen.clone()
        return Sampler(self.sampling, generator, self.tokens.clone(), is_seen)

    def take_over(self, other: "Sampler") -> None:
        """Goes on from where `other` stands, which has the same options and sizes."""
        self.generator.set_state(other.generator.get_state())
        self.tokens.copy_(other.tokens)
        if self.is_seen is not None and other.is_seen is not None:
            self.is_seen.copy_(other.is_seen)
