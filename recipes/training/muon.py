"""torch's Muon as a CUDA graph. It launches some 25 small kernels a matrix, one after another."""

import itertools
from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from ...models.cuda_graph import CudaGraph

STREAMS = 8


class GraphedMuon(torch.optim.Muon):
    """Needs gradients that stay in place, as a graph's do. Its state is that of plain Muon."""

    def __init__(self, weights: Sequence[Tensor], **options: Any) -> None:
        super().__init__(weights, **options)
        self.streams = [torch.cuda.Stream() for _ in range(STREAMS)]
        self.directions = CudaGraph(self._directions)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        directions = self.directions()
        torch._foreach_mul_(group["params"], 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(group["params"], directions, alpha=group["lr"])

    def _directions(self) -> list[Tensor]:
        """A step from zero weights at a rate of 1, since a graph would freeze the real rate."""
        (group,) = self.param_groups
        main, directions = torch.cuda.current_stream(), []
        for stream in self.streams:
            stream.wait_stream(main)
        for weight, stream in zip(group["params"], itertools.cycle(self.streams)):
            with torch.cuda.stream(stream), patch.dict(group, params=[weight], lr=1.0):
                values, weight.data = weight.data, torch.zeros_like(weight)
                super().step()
                directions.append(weight.data)
                weight.data = values
        for stream in self.streams:
            main.wait_stream(stream)
        return directions
