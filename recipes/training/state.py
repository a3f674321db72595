"""The model, its optimisers and its scales: all that a step changes and a checkpoint holds.

The batch, its sampled classes and the dropout seed are functions of the step, so a checkpoint needs
no data position or random state.
"""

from collections import defaultdict
from contextlib import nullcontext

import numpy as np
import torch
from lightning.fabric import Fabric
from torch import Tensor

from ...kernels import Ops, select
from ...models import LanguageModel
from ...models.fp8_scales import Fp8Scales
from ...models.precision import DTYPES
from ...models.roles import roles_of
from ..base import migrate
from ..base.formats import Record
from ..config.plugins import CAPTURE_REMEDY, blaming, patching
from ..tasks.objective import Objective
from ..tasks.sampling import is_sampled
from . import optimizer, sharding
from .best import BestModel
from .job import Job
from .parallel import is_distributed, parallel_for
from .perturbing import Perturbations
from .repeatable import repeatable_embeddings
from .schedule import Schedule
from .step_kinds import Inputs, StepGraphs, examples_of, warm_up


def initial_model(job: Job, ops: Ops | None = None) -> LanguageModel:
    """Built on the CPU, so that a seed gives the same weights on every device."""
    torch.manual_seed(job.settings.seed)
    ops = ops or select(**job.settings.kernels.as_arguments())
    model = job.task.model(job.settings.model, job.corpus.tokenizer.vocab_size, ops)
    model.activation_checkpointing = job.settings.activation_checkpointing
    job.task.set_up(model, job.settings)
    if job.start:
        job.start.load_weights(model, job.task.spec)
    return model


class TrainState:
    """A run that resumes from a `checkpoint` keeps its roles, and its choice of layers in fp8."""

    def __init__(
        self, job: Job, fabric: Fabric, model: LanguageModel, checkpoint: Record | None = None
    ) -> None:
        self.job = job
        self.settings = settings = job.settings
        self.fabric = fabric
        self.model = model
        stored = migrate.for_model(checkpoint, model) if checkpoint else {}
        self.roles = roles_of(model) | stored.get("roles", {})
        self.source_digests: list[str] = stored.get("source_digests", [])  # of its earlier steps
        self.fp8 = None
        if settings.precision == "fp8":
            only = stored["fp8"]["peaks"] if stored.get("fp8") else None
            self.fp8 = Fp8Scales(model, fabric.device, only)
        if settings.compile:
            model.compile_layers()
        dtype = DTYPES[settings.autocast]
        self.objective = Objective.of(job.task, model, job.corpus.tokenizer, dtype)
        self.objective.fp8 = self.fp8
        self.parallel = parallel_for(settings, fabric, self.objective)  # and on its device
        self.perturbations = Perturbations(settings, model, job.task.is_perturbed)
        graphs, is_shared = settings.cuda_graphs, is_distributed(fabric)
        self.optimizers = optimizer.build_optimizers(
            model, settings.optimizer, model.ops, graphs, is_shared, self.roles
        )
        self.schedule = Schedule.of(settings, checkpoint)
        self.scaler = torch.GradScaler(fabric.device.type, enabled=dtype == torch.float16)
        self.graphs: StepGraphs | None = None
        self.best = BestModel(job.task, model, settings.train.final_model == "best")
        self.is_prepared = False
        self.step = 0  # optimiser steps begun
        if stored:
            self._load(stored)

    def next_batch(self) -> Inputs:
        """Begins a step. Every rank gets the whole batch, and takes its slice later."""
        batch = self.job.batches[self.step]
        self.step += 1
        self.perturbations.draw(self.step, batch[:, 0], self.objective.boundary)
        classes = self.job.classes_of(self.step, batch)
        return Inputs.on(self.fabric.device, batch, classes)

    def backward(self, inputs: Inputs) -> dict[str, Tensor]:
        """Leaves the gradients of the batch's loss. Returns its terms, and what layers logged."""
        if not self.is_prepared:
            self._prepare(inputs)
            self.is_prepared = True
        if self.graphs is None:
            return self.parallel.reduce(self._accumulate(*inputs))
        self._seed_dropout(self.fabric.global_rank)
        return self.parallel.reduce(self.graphs.replay(inputs))

    def _prepare(self, first: Inputs) -> None:
        """Compiles, warms up and captures each kind of step to come, so that no later step does."""
        train, size = self.settings.train, self.job.micro_batch_size
        count = train.sampled_classes if is_sampled(train, self.step) else None
        examples = examples_of(first.batch, count)
        self.objective.compile_kernels([(batch[:size], classes) for batch, classes in examples])
        if self.fp8 and not self.fp8.is_calibrated:
            self.fp8.calibrate(lambda: self._accumulate(*first), self.fabric.world_size)
            self.model.zero_grad()
        if self.settings.cuda_graphs:
            warm_up(self._accumulate, examples, self.model, self.fp8)
            culprit = f"capturing {self.settings.plugins}"
            with nullcontext() if self.model.is_traceable else blaming(culprit, CAPTURE_REMEDY):
                self.graphs = StepGraphs(self._accumulate, examples, self.model)
        elif others := [each for each in examples if each.is_sampled != first.is_sampled]:
            warm_up(self._accumulate, others, self.model, self.fp8)

    def _accumulate(self, batch: Tensor, classes: Tensor | None = None) -> dict[str, Tensor]:
        rank, size = self.fabric.global_rank, self.job.micro_batch_size
        micro_batches = batch.chunk(self.fabric.world_size)[rank].split(size)
        passes = self.perturbations.passes
        totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=batch.device))
        for index, micro_batch in enumerate(micro_batches):
            place = rank * len(micro_batches) + index  # among those of all ranks
            if not self.settings.cuda_graphs:  # a graph has one seed a replay
                self._seed_dropout(place)
            for number in range(passes):
                is_last = index == len(micro_batches) - 1 and number == passes - 1
                with (
                    self.parallel.accumulating(more_follow=not is_last),
                    self.perturbations.applied(place * size, number),
                    repeatable_embeddings(self.model),
                ):
                    loss, metrics = self.parallel.module(micro_batch, batch, classes)
                    self.fabric.backward(
                        self.scaler.scale(loss / passes * self.parallel.loss_scale)
                    )
                for name, value in metrics.items():
                    totals[name] += value / passes
        return dict(totals)

    def _seed_dropout(self, micro_batch: int) -> None:
        """A plugin's layer may draw random numbers too."""
        if self.settings.model.dropout or self.settings.plugins:
            entropy = np.random.SeedSequence([self.settings.seed, self.step, micro_batch])
            torch.manual_seed(int(entropy.generate_state(1)[0]))

    def update(self) -> tuple[Tensor, float]:
        """Clip, and step the optimisers. Returns the gradient's norm and the learning rate."""
        settings = self.settings.optimizer
        for each in self.optimizers:
            self.scaler.unscale_(each)
        norm, clip = optimizer.norm_and_clip(self.model, settings.clip)
        lr = self.schedule.at(self.step)
        # The scaler looks for an overflow in each optimiser's own gradients, before clipping.
        overflowed = self.scaler.is_enabled() and len(self.optimizers) > 1 and not norm.isfinite()
        if not overflowed:
            for each in self.optimizers:
                optimizer.take_step(each, lr, clip, self.scaler)
        self.scaler.update()
        if self.fp8:
            self.fp8.update(self.fabric.world_size)
        if self.graphs is None:  # a graph overwrites its gradients in place
            self.model.zero_grad()
        return norm, lr

    def end_at(self, steps: int) -> None:
        """Between two steps. Only an earlier end is sure to need no new kind of step."""
        self.job = self.job.with_steps(steps)
        self.settings = self.job.settings
        self.schedule = self.schedule.changed(self.step, self.settings.optimizer.lr, steps)

    def validate(self) -> Record:
        share = (self.job.micro_batch_size, self.fabric.global_rank, self.fabric.world_size)
        scores = self.objective.validate(self.job.validation, *share)
        self.best.consider(self.step, scores)
        return scores

    def weights(self) -> Record:
        """Whole on the first rank. Like `state_dict`, it is for every rank to call."""
        return sharding.gathered(self.model.state_dict())

    def state_dict(self) -> Record:
        return {
            "step": self.step,
            "state_dict": sharding.gathered(self.objective.state_dict()),
            "roles": self.roles,
            "optimizer": optimizer.state_by_name(self.model, self.optimizers),
            "schedule": self.schedule.to_stored(),
            "scaler": self.scaler.state_dict(),
            "fp8": self.fp8.state_dict() if self.fp8 else None,
            "settings": self.settings.as_dict(),
            "plugins": self.job.plugins,
            "patches": patching(self.settings),
            "tokenizer": self.job.corpus.tokenizer.to_json(),
            **self.job.task.spec.to_stored(),
            "best": self.best.kept,
            "origins": [vars(origin) for origin in self.job.origins],
            "source": self.job.start.source if self.job.start else None,
            "data_fingerprint": self.job.corpus.fingerprint,
            "last_batch": self.job.batch_digest(self.step),
        }

    def _load(self, checkpoint: Record) -> None:
        self.step = checkpoint["step"]
        self.best.kept = checkpoint["best"]
        sharding.load_weights(self.objective, checkpoint["state_dict"])
        optimizer.load_state_by_name(self.model, self.optimizers, checkpoint["optimizer"])
        if self.fp8 and checkpoint["fp8"]:
            self.fp8.load_state_dict(checkpoint["fp8"])
        if checkpoint["scaler"]:
            self.scaler.load_state_dict(checkpoint["scaler"])
