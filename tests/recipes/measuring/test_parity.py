"""The verdict's checks of the loss curves, on runs that are made up."""

import pytest

from gatefuse.recipes.measuring.ablation.arms import plan
from gatefuse.recipes.measuring.ablation.parity import verdict
from running import settings_of

CPU = "trainer.accelerator=cpu"


def record(name, training_gap, validation_gap):
    losses = [3 + training_gap] * 12
    own = {"name": name, "losses": losses, "val_loss": 4 + validation_gap}
    return own | {"status": "ok", "gradients": {}}


@pytest.mark.parametrize(("gap", "passed"), [(0.05, True), (0.07, False)])
def test_baseline_that_meets_eagers_validation_loss_by_chance_still_shows_the_noise(gap, passed):
    settings = settings_of("experiment=cpu", "recipe=ablate", "precision=fp8", CPU)
    arms = plan(settings)
    runs = [record("eager", 0, 0), record("fused", 0.02, gap), record("eager+bf16", 0.02, 0)]
    parity = verdict(arms, {run["name"]: run for run in runs}, "fp8")
    assert (parity["passed"], parity["twin"]) == (passed, "eager+bf16")
    assert arms[-1].settings(settings).precision == "bf16"
