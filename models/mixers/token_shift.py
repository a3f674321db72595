"""The token shift: each token takes in a learned share of the one before it.

Attention needs a head to learn that. A recurrence has it already, and gains nothing from this.
"""

import torch
from torch import Tensor, nn

from ..promises import traceable
from ..states import zeros_beside

FIRST_SHARE = 0.25


class TokenShift(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.share = nn.Parameter(torch.full((width,), FIRST_SHARE))

    def initial_state(self, batch: int) -> Tensor:
        return zeros_beside(self.share, batch, 1, len(self.share))

    @traceable
    def forward(
        self, x: Tensor, resets: Tensor | None = None, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """`state` is the token before the first. A document does not see the one before it."""
        first = torch.zeros_like(x[:, :1]) if state is None else state.to(x.dtype)
        before = torch.cat([first, x[:, :-1]], dim=1)
        if resets is not None:
            before = torch.where(resets[..., None], 0, before)
        last = None if state is None else x[:, -1:].to(state.dtype)
        return self.share.to(x.dtype) * before, last
