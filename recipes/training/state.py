"""The model, its optimisers and its scales: all that a step changes and a checkpoint holds.

The batch, its sampled classes and the dropout seed are functions of the step, so a checkpoint needs
no data position or random state.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.fabric import Fabric
from torch import Tensor

from ...kernels import Ops, select
from ...models import LanguageModel
from ...models.cuda_graph import side_by_side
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
from .casting import casting_by_block
from .job import Job
from .parallel import is_distributed, parallel_for
from .perturbing import Perturbations
from .repeatable import repeatable_embeddings
from .schedule import Schedule
from .step_kinds import Inputs, StepGraphs, examples_of, warm_up


class Figures(NamedTuple):
    """What a step has measured. The values are on the device, and the next step overwrites them."""

    names: list[str]
    values: Tensor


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
        is_shared, has_scaler = is_distributed(fabric), dtype == torch.float16
        # A graph holds no collective, no plugin's optimiser, and no decision to skip a step.
        can_hold_update = settings.optimizer.is_built_in and not (is_shared or has_scaler)
        self.is_one_graph = settings.cuda_graphs and can_hold_update
        muon_graphs = settings.cuda_graphs and not self.is_one_graph
        self.optimizers = optimizer.build_optimizers(
            model, settings.optimizer, model.ops, muon_graphs, is_shared, self.roles
        )
        self.schedule = Schedule.of(settings, checkpoint)
        self.scaler = torch.GradScaler(fabric.device.type, enabled=has_scaler)
        share = self.parallel.loss_scale / self.perturbations.passes
        self.loss_gradient = torch.tensor(share, device=fabric.device)
        self.graphs: StepGraphs[Any] | None = None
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

    def take_step(self, inputs: Inputs) -> Figures:
        """The forward and backward passes, and the update, of the step that has begun."""
        optimizer.set_learning_rate(self.optimizers, self.schedule.at(self.step))
        if not self.is_prepared:
            return self._first_step(inputs)
        if self.graphs is None:
            return self._whole_step(*inputs)
        self._seed_dropout(self.fabric.global_rank)
        replayed = self.graphs.replay(inputs)
        return replayed if self.is_one_graph else self.update(self.parallel.reduce(replayed))

    def _first_step(self, first: Inputs) -> Figures:
        """Also compiles, warms up and captures each kind of step, so that no later step does."""
        train = self.settings.train
        count = train.sampled_classes if is_sampled(train, self.step) else None
        examples = examples_of(first.batch, count)
        compiles_passes = self.model.is_traceable and not self.objective.is_sharded
        if compiles_passes:
            self.model.ops.compile_ahead(partial(self._launch_steps, examples))
        if self.fp8 and not self.fp8.is_calibrated:
            self.fp8.calibrate(lambda: self._accumulate(*first), self.fabric.world_size)
            self.model.zero_grad()
        if others := [each for each in examples if each.is_sampled != first.is_sampled]:
            warm_up(self._accumulate, others, self.model, self.fp8)

        self._seed_dropout(self.fabric.global_rank)
        terms = self.parallel.reduce(self._accumulate(*first))  # the warm-up of its own kind
        if not compiles_passes:
            self.model.ops.compile_ahead(self._launch_update)
        figures = self.update(terms)
        if self.settings.cuda_graphs:
            captured = self._whole_step if self.is_one_graph else self._accumulate
            culprit = f"capturing {self.settings.plugins}"
            with nullcontext() if self.model.is_traceable else blaming(culprit, CAPTURE_REMEDY):
                self.graphs = StepGraphs(captured, examples, self.model)
        self.is_prepared = True
        return figures

    def _launch_steps(self, examples: list[Inputs]) -> None:
        """For `compile_ahead`, under which no kernel runs."""
        for batch, classes in examples:
            with self._casting():
                self.objective.set_gradients(batch[: self.job.micro_batch_size], classes)
        self._launch_update()
        self.parallel.launch_kernels()
        self.model.zero_grad()

    def _launch_update(self) -> None:
        limit = self.settings.optimizer.clip
        optimizer.launch_kernels(self.model, self.optimizers, limit, self.model.ops)

    def _whole_step(self, batch: Tensor, classes: Tensor | None = None) -> Figures:
        return self.update(self.parallel.reduce(self._accumulate(batch, classes)))

    def _accumulate(self, batch: Tensor, classes: Tensor | None = None) -> dict[str, Tensor]:
        """Leaves the gradients of the batch's loss. Returns its terms, and what layers logged."""
        rank, size = self.fabric.global_rank, self.job.micro_batch_size
        micro_batches = batch.chunk(self.fabric.world_size)[rank].split(size)
        passes = self.perturbations.passes
        totals: dict[str, Tensor] = {}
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
                    self._casting(),
                ):
                    loss, metrics = self.parallel.module(micro_batch, batch, classes)
                    self.fabric.backward(self.scaler.scale(loss), gradient=self.loss_gradient)
                for name, value in metrics.items():
                    share = value if passes == 1 else value / passes
                    totals[name] = totals[name] + share if name in totals else share
        return totals

    def _casting(self) -> AbstractContextManager[None]:
        """It saves launches on the GPU at a cost on the host, and `torch.compile` has its own."""
        dtype, settings = self.objective.dtype, self.settings
        is_fused = self.model.ops.backends["optimizer"] == "fused"
        if dtype.itemsize == 2 and is_fused and settings.cuda_graphs and not settings.compile:
            return casting_by_block(self.model, dtype)
        return nullcontext()

    def _seed_dropout(self, micro_batch: int) -> None:
        """A plugin's layer may draw random numbers too."""
        if self.settings.model.dropout or self.settings.plugins:
            entropy = np.random.SeedSequence([self.settings.seed, self.step, micro_batch])
            torch.manual_seed(int(entropy.generate_state(1)[0]))

    def update(self, terms: dict[str, Tensor]) -> Figures:
        """Clips, and steps the optimisers and the fp8 scales. Adds its figures to `terms`."""
        for each in self.optimizers:
            self.scaler.unscale_(each)
        limit = self.settings.optimizer.clip
        norm, clip = optimizer.norm_and_clip(self.model, limit, self.model.ops)
        # The scaler looks for an overflow in each optimiser's own gradients, before clipping.
        overflowed = self.scaler.is_enabled() and len(self.optimizers) > 1 and not norm.isfinite()
        stepped = [] if overflowed else self.optimizers
        parts = [partial(optimizer.take_step, each, clip, self.scaler) for each in stepped]
        if self.fp8:
            parts.append(partial(self.fp8.update, self.fabric.world_size))
        side_by_side(parts)
        self.scaler.update()
        if self.graphs is None:  # a graph of the passes alone overwrites its gradients in place
            self.model.zero_grad()
        named = terms | {"grad_norm": norm}
        if self.fp8:
            named["fp8_overflows"] = self.fp8.overflows.float()
        return Figures(list(named), torch.stack(list(named.values())))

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
