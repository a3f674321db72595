"""How far a variant's loss and gradients are from exact, beside how far eager's own are.

One batch is one draw of the rounding errors. A small parameter's error lies in few directions, so
the ratio of two such draws has a long tail. A variant near its tolerance is therefore measured
on more batches, and judged on them all together.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ....kernels import select
from ....models.check import randomise_zeros
from ....models.fp8_scales import Fp8Scales
from ...base.formats import Record
from ...tasks.objective import Objective
from ...training.job import Job
from ...training.state import TrainState, initial_model
from ...training.step_kinds import Inputs
from .parity import CLEAR_PASS, MAX_BATCHES, MAX_SCALAR_SIZE, is_clear, shares_of_tolerance

BOUNDARIES_PER_SEQUENCE = 2
FP16_LOSS_SCALE = 2.0**14
E4M3_ROUNDING = 2**-4  # the largest relative error of a cast

Tensors = dict[str, Tensor]


def probe_batch(job: Job, step: int, device: torch.device) -> Inputs:
    """A training batch with document boundaries put in, since a corpus may have almost none."""
    batch = job.batches[step]
    sequences, _, length = batch.shape
    places = np.random.default_rng(step).integers(length, size=(sequences, BOUNDARIES_PER_SEQUENCE))
    tokenizer = job.corpus.tokenizer
    start = ~tokenizer.end_of_text if tokenizer.marks_starts else tokenizer.end_of_text
    np.put_along_axis(batch[:, 0], places, start, axis=1)
    return Inputs.on(device, batch, job.classes_of(step + 1, batch))


def _with_new_rounding(weights: Tensors, seed: int) -> Tensors:
    """Each matrix moved at random by up to fp8's rounding error.

    Fused and eager have other scales, so they round a weight differently, and each in the same way
    on every batch. Pooling would never average that draw.
    """
    moved = dict(weights)
    generator = torch.Generator(next(iter(weights.values())).device).manual_seed(seed)
    for name, weight in weights.items():
        if weight.ndim == 2 and weight.is_floating_point():
            shares = torch.empty_like(weight).uniform_(-1, 1, generator=generator)
            moved[name] = weight * (1 + E4M3_ROUNDING * shares)
    return moved


def _measure(objective: Objective, weights: Tensors, inputs: Inputs, micro_batch: int) -> Tensors:
    """The loss and every gradient, in smaller micro-batches if need be."""
    model = objective.model.eval()
    model.load_state_dict(weights)
    scale = FP16_LOSS_SCALE if objective.dtype == torch.float16 else 1.0

    def forward_and_backward() -> Tensor:
        model.zero_grad()
        shares = []
        for part in inputs.batch.split(micro_batch):
            share, _ = objective(part, *inputs)
            (share * scale).backward()
            shares.append(share)
        return torch.stack(shares).sum().detach()

    while True:
        try:
            if objective.fp8:  # a run's scales do not suit other weights
                objective.fp8.calibrate(forward_and_backward)
            loss = forward_and_backward()
            break
        except torch.OutOfMemoryError:
            if micro_batch == 1:
                raise
            micro_batch //= 2
    gradients = {name: w.grad / scale for name, w in model.named_parameters() if w.grad is not None}
    return {"loss": loss, **gradients}


class GradientCheck:
    """Exact means eager in fp32. Where the variant itself is fp32, it means fp64."""

    def __init__(self, job: Job, arm: Objective) -> None:
        self.job = job
        self.arm = arm
        self.precision = str(job.settings.precision)
        exact = torch.float64 if arm.dtype == torch.float32 else torch.float32
        self.eager = self.built(arm.dtype)
        self.exact = self.built(exact).to(exact)
        weights = arm.model.named_parameters()
        self.scalars = [name for name, weight in weights if weight.numel() <= MAX_SCALAR_SIZE]

    def built(self, dtype: torch.dtype, **backends: str) -> Objective:
        model = initial_model(self.job, select("eager", **backends))
        objective = Objective.of(self.job.task, model, self.job.corpus.tokenizer, dtype)
        if self.arm.fp8 and dtype == self.arm.dtype:
            objective.fp8 = Fp8Scales(model, self.arm.device)
        return objective.to(self.arm.device)

    def pooled_errors(
        self, weights: Tensors, step: int, arms: dict[str, Objective]
    ) -> Iterator[Record]:
        """After each batch from `step` on, the relative errors over all of them so far."""
        squares: dict[str, dict[str, float]] = {name: {} for name in (*arms, "eager", "exact")}
        size = self.job.micro_batch_size
        for number in range(step, step + MAX_BATCHES):
            inputs = probe_batch(self.job, number, self.arm.device)
            drawn = weights
            if self.arm.fp8 and number > step:
                drawn = _with_new_rounding(weights, number)
            exact = _measure(self.exact, drawn, inputs, max(size // 4, 1))
            for name, sums in squares.items():  # against zeros, the error is the size itself
                objective = (arms | {"eager": self.eager}).get(name)
                got = _measure(objective, drawn, inputs, size) if objective else {}
                for key, wanted in exact.items():
                    sums[key] = sums.get(key, 0) + float((got.get(key, 0) - wanted).norm()) ** 2
            errors: Record = {"batches": number - step + 1, "scalars": self.scalars}
            sizes = {key: max(square, 1e-60) for key, square in squares["exact"].items()}
            for name in (*arms, "eager"):
                errors[name] = {key: math.sqrt(squares[name][key] / sizes[key]) for key in sizes}
            yield errors

    def stage(self, weights: Tensors, step: int) -> Record:
        """The errors of the variant and of eager, and the ops at fault if they are too large."""
        for errors in self.pooled_errors(weights, step, {"arm": self.arm}):
            if is_clear(errors, self.precision):
                break
        shares = shares_of_tolerance(errors, "arm", self.precision)
        failed = [key for key, share in shares.items() if share > 1]
        return errors | {"at_fault": self._at_fault(weights, step, failed, errors["batches"])}

    def _at_fault(self, weights: Tensors, step: int, failed: list[str], batches: int) -> list[str]:
        """Each op that breaks a failed tolerance by itself, with every other op eager."""
        backends = self.arm.model.ops.backends | {"optimizer": "eager"}  # it makes no gradient
        own = {op: name for op, name in backends.items() if name != "eager"}
        if not (failed and own):
            return []
        alone = {op: self.built(self.arm.dtype, **{op: name}) for op, name in own.items()}
        errors = next(
            e for e in self.pooled_errors(weights, step, alone) if e["batches"] == batches
        )
        shares = {op: shares_of_tolerance(errors, op, self.precision) for op in own}
        worst = {op: max(shares[op][key] for key in failed) for op in own}
        # A gross error fails on few batches, on which a right op can exceed its tolerance too.
        least = max(1, max(worst.values()) / 2)
        # An error just past the tolerance may need the other ops' rounding to get there.
        guilty = [op for op in own if worst[op] >= least] or [max(own, key=worst.__getitem__)]
        return [f"{op} ({own[op]})" for op in guilty if worst[op] > CLEAR_PASS]


def compare_gradients(state: TrainState) -> Record:
    """By stage: at the first step, and at the trained weights."""
    state.graphs = None
    for optimizer in state.optimizers:
        optimizer.state.clear()
    check = GradientCheck(state.job, state.objective)
    randomise_zeros(check.eager.model)
    first, trained = (
        {name: weight.clone() for name, weight in model.state_dict().items()}
        for model in (check.eager.model, state.model)
    )
    return {"first step": check.stage(first, 0), "trained": check.stage(trained, state.step)}
