"""How far an arm's loss and gradients are from exact, beside how far eager's own are."""

import numpy as np
import torch
from torch import Tensor

from ...base.formats import Record
from ...tasks.objective import Objective
from ...training.job import Job
from ...training.state import TrainState, initial_model

BOUNDARIES_PER_ROW = 2
FP16_LOSS_SCALE = 2.0**14


def probe_batch(job: Job, step: int) -> Tensor:
    """A training batch with document boundaries put in, since a corpus may have almost none."""
    batch = job.batches[step]
    rows, _, length = batch.shape
    places = np.random.default_rng(step).integers(length, size=(rows, BOUNDARIES_PER_ROW))
    np.put_along_axis(batch[:, 0], places, job.corpus.tokenizer.end_of_text, axis=1)
    return torch.from_numpy(batch)


def _measure(objective: Objective, batch: Tensor, micro_batch: int) -> dict[str, Tensor]:
    """The loss and every gradient, in smaller passes if need be."""
    model = objective.model.eval()
    scale = FP16_LOSS_SCALE if objective.dtype == torch.float16 else 1.0
    while True:
        model.zero_grad()
        try:
            shares = []
            for rows in batch.split(micro_batch):
                shares.append(objective(rows, batch))
                (shares[-1] * scale).backward()
            break
        except torch.OutOfMemoryError:
            if micro_batch == 1:
                raise
            micro_batch //= 2
    gradients = {name: w.grad / scale for name, w in model.named_parameters() if w.grad is not None}
    return {"loss": torch.stack(shares).sum().detach(), **gradients}


def _errors(got: dict[str, Tensor], exact: dict[str, Tensor]) -> dict[str, float]:
    """Relative norms. A gradient that is missing counts as zeros."""
    return {
        name: float((got.get(name, 0.0) - wanted).norm() / wanted.norm().clamp(min=1e-30))
        for name, wanted in exact.items()
    }


def compare_gradients(state: TrainState) -> Record:
    """By stage and by parameter, the errors of the arm and of eager at the same precision.

    Exact means eager in fp32. Where the arm itself is fp32, it means fp64.
    """
    job, arm, device = state.job, state.objective, state.fabric.device
    state.graph = None
    for optimizer in state.optimizers:
        optimizer.state.clear()
    exact_dtype = torch.float64 if arm.dtype == torch.float32 else torch.float32
    eager, exact = (
        Objective(job.task, initial_model(job, default="eager"), arm.end_of_text, dtype).to(device)
        for dtype in (arm.dtype, exact_dtype)
    )
    exact.to(exact_dtype)
    stages = {"first step": (0, _copy(eager)), "trained": (state.step, _copy(arm))}
    compared = {}
    for stage, (step, weights) in stages.items():
        for objective in (arm, eager, exact):
            objective.model.load_state_dict(weights)
        batch, size = probe_batch(job, step).to(device), job.micro_batch_size
        wanted = _measure(exact, batch, max(size // 4, 1))
        compared[stage] = {
            "arm": _errors(_measure(arm, batch, size), wanted),
            "eager": _errors(_measure(eager, batch, size), wanted),
        }
    return compared


def _copy(objective: Objective) -> dict[str, Tensor]:
    return {name: weight.clone() for name, weight in objective.model.state_dict().items()}
