"""How many batches the verdict takes, on errors that are made up."""

import pytest
import torch

from gatefuse.models.fp8_scales import Fp8Scales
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


def test_each_further_batch_in_fp8_draws_the_rounding_of_the_weights_anew(small, monkeypatch):
    job = Job.prepare(settings_of(*small, "precision=fp8", "trainer.accelerator=cpu"))
    arm = Objective(job.task, initial_model(job), 256, torch.bfloat16)
    arm.fp8 = Fp8Scales(arm.model, arm.device)
    check, seen = gradients.GradientCheck(job, arm), []

    def measure(objective, weights, *_):
        """The variant is unlucky in how it rounds the given weights, and only those."""
        seen.append(weights["weight"])
        ratio = 3 if objective is arm and torch.equal(weights["weight"], torch.ones(4, 4)) else 1
        return {"weight": torch.tensor(1 + 0.01 * ratio * (objective is not check.exact))}

    monkeypatch.setattr(gradients, "_measure", measure)
    stage = check.stage({"weight": torch.ones(4, 4)}, 0)
    assert stage["arm"]["weight"] < 2 * stage["eager"]["weight"]
    exact, own, eagers = seen[-3:]
    assert exact is own is eagers
    assert 0 < (own - 1).abs().max() <= 2**-4


@pytest.mark.parametrize(
    ("ratios", "batches", "at_fault"),
    [([3], 1, []), ([10, 1], 8, []), ([30], 8, ["norm (fused)"])],
    ids=["unlucky", "very unlucky once", "wrong"],
)
def test_a_scalars_error_has_more_room_and_fails_only_on_every_batch(
    small, monkeypatch, ratios, batches, at_fault
):
    job = Job.prepare(settings_of(*small, "precision=bf16", "kernels.norm=fused"))
    arm = Objective(job.task, initial_model(job), 256, torch.bfloat16)
    arm.model.scalar = torch.nn.Parameter(torch.zeros(1))
    check, draws = gradients.GradientCheck(job, arm), iter(ratios + ratios[-1:] * 99)

    def measure(objective, *_):
        ratio = 0 if objective is check.exact else 1 if objective is check.eager else next(draws)
        return {"scalar": torch.tensor(1 + 0.01 * ratio)}

    monkeypatch.setattr(gradients, "_measure", measure)
    stage = check.stage({}, 0)
    assert (stage["batches"], stage["at_fault"]) == (batches, at_fault)
