"""Stands in for `Sampling`, also inside a CUDA graph."""

import torch


class Forcing:
    """Chooses the given `tokens` `[B, T]` in turn, and keeps the logits that it was shown."""

    repetition_penalty = 1

    def __init__(self, tokens, vocab_size):
        self.tokens = torch.nn.functional.pad(tokens, (0, 1))  # a GPU runs a step ahead
        self.logits = torch.zeros(*self.tokens.shape, vocab_size, device=tokens.device)
        self.step = tokens.new_zeros(1)

    def choose(self, logits, generator):
        self.logits.index_copy_(1, self.step, logits[:, None].float())
        chosen = self.tokens.index_select(1, self.step)
        self.step += 1
        return chosen

    def logits_from(self, decoder, prompts):
        """`[B, T, vocabulary]`: those before each of the tokens."""
        self.step.zero_()
        steps = decoder.continuations(prompts, self, seed=0)
        for wanted in self.tokens.T[:-1].tolist():
            assert next(steps) == wanted
        return self.logits[:, :-1].clone()
