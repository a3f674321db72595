import pytest
import torch

from comparison import DEVICE, assert_close, randn
from gatefuse.recipes.training.stacked_muon import StackedMuon


@pytest.mark.parametrize("graphs", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_each_part_takes_the_steps_that_torchs_muon_gives_it_alone(graphs):
    shapes = {(48, 16): 3, (16, 16): 1, (80, 16): 2, (16, 40): 1}
    packed = {torch.nn.Parameter(randn(*shape, scale=0.01)): n for shape, n in shapes.items()}
    alone = [
        torch.nn.Parameter(part.clone()) for w, n in packed.items() for part in w.detach().chunk(n)
    ]
    options = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.5}
    ours, theirs = StackedMuon(packed, graphs, **options), torch.optim.Muon(alone, **options)
    for weight in packed:
        weight.grad = torch.zeros_like(weight, device=DEVICE)
    for lr in (0.1, 0.3, 0.2, 0.05):
        parts = [part for w, n in packed.items() for part in w.grad.normal_().chunk(n)]
        for weight, gradient in zip(alone, parts, strict=True):
            weight.grad = gradient.clone()
        for optimizer in (ours, theirs):
            optimizer.param_groups[0]["lr"] = lr
            optimizer.step()
    parts = [part for w, n in packed.items() for part in w.chunk(n)]
    for got, wanted in zip(parts, alone, strict=True):
        assert_close(got, wanted, 5e-2)  # both iterate in bf16
