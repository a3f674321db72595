"""A mixer of your own: a gated blend of each token with the one before it.

python train.py plugins=[examples/shift.py] model.mixers=[shift,recurrence]
"""

import torch
from torch import Tensor, nn

from gatefuse.kernels import Ops
from gatefuse.models import ModelConfig, register_mixer


@register_mixer("shift")
class Shift(nn.Module):
    def __init__(self, config: ModelConfig, *, ops: Ops, share: float = 0.5) -> None:
        super().__init__()
        self.ops = ops
        self.share = nn.Parameter(torch.full((config.width,), float(share)))
        self.project = nn.Linear(config.width, 2 * config.width, bias=False)
        self.out = nn.Linear(config.width, config.width, bias=False)
        nn.init.zeros_(self.out.weight)

    def initial_state(self, batch: int) -> Tensor:
        """The token before the first."""
        return self.share.new_zeros(batch, 1, len(self.share))

    def forward(
        self, x: Tensor, resets: Tensor | None = None, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        first = self.initial_state(len(x)) if state is None else state
        before = torch.cat([first.to(x.dtype), x[:, :-1]], dim=1)
        if resets is not None:  # a document does not see the one before it
            before = before.masked_fill(resets[..., None], 0)
        blend = x + self.share * (before - x)
        return self.out(self.ops.swiglu(self.project(blend))), x[:, -1:]
