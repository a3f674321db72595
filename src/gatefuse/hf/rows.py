"""From transformers' masks and position ids to what the layers take: tokens and `resets`.

A recurrence cannot pass over a masked token. So a sequence's masked tokens are moved to its front,
where a reset cuts them off from the text, and the outputs are moved back afterwards.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    inputs: Tensor  # token ids [B, T], or embeddings [B, T, width]
    mask: Tensor  # [B, T], false for padding
    resets: Tensor  # [B, T], true where a document starts
    ids: Tensor  # [B, T], for the pointer: `NO_ID` where only an embedding was given

    @property
    def length(self) -> int:
        return self.mask.shape[1]

    def embeddings(self, embed: Callable[[Tensor], Tensor]) -> Tensor:
        return self.inputs if self.inputs.is_floating_point() else embed(self.inputs)

    def followed_by(self, new: "Rows", embed: Callable[[Tensor], Tensor]) -> "Rows":
        inputs = [self.inputs, new.inputs]
        if self.inputs.ndim != new.inputs.ndim:
            inputs = [self.embeddings(embed), new.embeddings(embed)]
        pairs = (inputs, [self.mask, new.mask], [self.resets, new.resets], [self.ids, new.ids])
        return Rows(*(torch.cat(pair, dim=1) for pair in pairs))

    def masked(self, attention_mask: Tensor | None) -> "Rows":
        if attention_mask is None:
            return self
        if not isinstance(attention_mask, Tensor) or attention_mask.shape != self.mask.shape:
            raise ValueError(
                f"attention_mask must be [batch, cached and new tokens] = {[*self.mask.shape]}, "
                f"got {[*getattr(attention_mask, 'shape', ())]}. "
                "To pack documents in a sequence, give position_ids that restart at 0"
            )
        return self._replace(mask=attention_mask.to(self.mask.device) != 0)

    def cut_off_padding(self) -> "Rows":
        """With a reset at each masked token, and at the first that is not masked."""
        return self._replace(resets=self.resets | ~self.mask | (self.mask.cumsum(1) == 1))

    def span(self, start: int | None, stop: int | None) -> "Rows":
        return Rows(*(part[:, start:stop] for part in self))

    def reordered(self, order: Tensor) -> "Rows":
        return Rows(*(reorder(part, order) for part in self))

    def padding_first(self) -> tuple[Tensor, Tensor]:
        """The order that puts masked tokens first, and the way back, each for `reorder`.

        On the way back a masked token gets the output of the token before it. So the last place
        of a sequence that is padded on the right predicts the token after its text.
        """
        order = self.mask.byte().argsort(dim=1, stable=True)
        return order, (~self.mask).sum(1, keepdim=True) + self.mask.cumsum(1) - 1


def reorder(x: Tensor, order: Tensor) -> Tensor:
    """`x` `[B, T, ...]` with each sequence in its own order."""
    return x[torch.arange(len(x), device=x.device)[:, None], order.to(x.device)]


def restarts(position_ids: Tensor, mask: Tensor) -> Tensor:
    """`[B, T]`: where the positions start again. The layers count from there on their own."""
    if position_ids.shape not in (mask.shape, (1, mask.shape[1])):
        raise ValueError(
            f"position_ids must be [batch, new tokens] = {[*mask.shape]}, "
            f"got {[*position_ids.shape]}"
        )
    position_ids = position_ids.to(mask.device)
    jumps = (position_ids.diff() != 1) & (position_ids[:, 1:] != 0)
    if (jumps & mask[:, 1:] & mask[:, :-1]).any():
        raise ValueError("position_ids must rise by one, or restart at 0 for a new document")
    return (position_ids == 0).expand_as(mask)
