"""A mixer with an embedding, linear layers and a weight of three axes."""

import torch
from torch import nn

from gatefuse.models import register_mixer


@register_mixer("codes")
class Codes(nn.Module):
    def __init__(self, config, *, ops):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1, 1, config.width))
        self.register_buffer("offset", torch.full((1, 8), 0.1))
        self.choose = nn.Linear(config.width, 8)
        self.codes = nn.Embedding(8, config.width)
        self.out = nn.Linear(config.width, config.width, bias=False)

    def forward(self, x, resets=None, state=None):
        shares = (self.choose(x) + self.offset).softmax(-1)
        return self.out(self.gain * (shares @ self.codes.weight)), None
