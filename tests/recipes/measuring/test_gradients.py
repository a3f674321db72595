"""How many batches the verdict takes, on errors that are made up."""

import pytest
import torch

from gatefuse.recipes.measuring.ablation import gradients
from gatefuse.recipes.tasks.objective import Objective
from gatefuse.recipes.training.job import Job
from gatefuse.recipes.training.state import initial_model
from running import settings_of


@pytest.mark.parametrize(
    ("ratios", "batches", "passed"),
    [
        ([1.1], 1, True),
        ([2.2, 1, 1, 1], 4, True),
        ([2.2], 8, False),
        ([5], 4, False),
        ([50], 1, False),
    ],
    ids=["clear", "one unlucky batch", "always a little", "always much", "gross"],
)
def test_errors_near_a_limit_are_pooled_over_more_batches(
    small, monkeypatch, ratios, batches, passed
):
    job = Job.prepare(settings_of(*small, "precision=bf16", "kernels.norm=fused"))
    arm = Objective(job.task, initial_model(job), 256, torch.bfloat16)
    check, draws = gradients.GradientCheck(job, arm), iter(ratios + ratios[-1:] * 99)

    def measure(objective, *_):
        ratio = 0 if objective is check.exact else 1 if objective is check.eager else next(draws)
        return {"weight": torch.tensor(1 + 0.01 * ratio)}

    monkeypatch.setattr(gradients, "_measure", measure)
    stage = check.stage({}, 0)
    assert (stage["batches"], stage["arm"]["weight"] <= 0.02) == (batches, passed)
    assert stage["at_fault"] == ["norm (fused)"] * (not passed)
