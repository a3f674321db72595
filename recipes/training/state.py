"""The model, its optimisers and its scales: all that a step changes and a checkpoint holds.

The batch and the dropout seed are functions of the step, so no data position or random state is.
"""

from contextlib import nullcontext

import numpy as np
import torch
from lightning.fabric import Fabric
from torch import Tensor

from ...kernels import select
from ...models import LanguageModel
from ...models.cuda_graph import CudaGraph, graphed_backward
from ...models.fp8 import Fp8Scales
from ...models.language_model import has_plugins
from ...models.precision import DTYPES
from ..base.formats import Record
from ..config.plugins import CAPTURE_REMEDY, blaming
from ..tasks.objective import Objective
from . import sharding
from .best import BestModel
from .job import Job
from .optimizer import build_optimizers, learning_rate, norm_and_clip
from .parallel import is_distributed, parallel_for
from .perturbing import Perturbations


def initial_model(job: Job, **backends: str) -> LanguageModel:
    """Built on the CPU, so that a seed gives the same weights on every device."""
    torch.manual_seed(job.settings.seed)
    ops = select(**backends or job.settings.kernels.as_arguments())
    model = job.task.model(job.settings.model, job.corpus.tokenizer.vocab_size, ops)
    model.activation_checkpointing = job.settings.activation_checkpointing
    job.task.set_up(model, job.settings)
    if job.start:
        job.start.load_weights(model, job.task.spec)
    return model


class TrainState:
    def __init__(self, job: Job, fabric: Fabric, model: LanguageModel) -> None:
        self.job, self.settings, self.fabric, self.model = job, job.settings, fabric, model
        self.fp8 = Fp8Scales(model, fabric.device) if self.settings.precision == "fp8" else None
        if self.settings.compile:
            model.compile_layers()
        dtype = DTYPES[self.settings.autocast]
        self.objective = Objective(job.task, model, job.corpus.tokenizer.end_of_text, dtype)
        self.objective.fp8 = self.fp8
        self.parallel = parallel_for(self.settings, fabric, self.objective)  # and on its device
        self.perturbations = Perturbations(self.settings, model, job.task.is_perturbed)
        self.optimizers = build_optimizers(
            model,
            self.settings.optimizer,
            model.ops,
            self.settings.cuda_graphs,
            is_distributed(fabric),
        )
        self.scaler = torch.GradScaler(fabric.device.type, enabled=dtype == torch.float16)
        self.graph: CudaGraph[Tensor] | None = None
        self.best = BestModel(job.task, model, self.settings.train.final_model == "best")
        self.compiled = False
        self.step = 0  # optimiser steps begun

    def next_batch(self) -> Tensor:
        """Begins a step. Every rank gets the whole batch, and takes its slice later."""
        batch = torch.from_numpy(self.job.batches[self.step])
        self.step += 1
        self.perturbations.draw(self.step)
        on_gpu = self.fabric.device.type == "cuda"
        return batch.pin_memory().to(self.fabric.device, non_blocking=True) if on_gpu else batch

    def backward(self, batch: Tensor) -> Tensor:
        """Leaves the gradients of the batch's mean loss, and returns that loss."""
        if not self.compiled:
            self.objective.compile_kernels(batch[: self.job.micro_batch_size])
            self.compiled = True
        if self.fp8 and not self.fp8.is_calibrated:
            self.fp8.calibrate(lambda: self._accumulate(batch), self.fabric.world_size)
            self.model.zero_grad()
        if self.settings.cuda_graphs:
            self.graph = self.graph or graphed_backward(self._accumulate, self.model, batch)
            self._seed_dropout(self.fabric.global_rank)
            capturing = has_plugins(self.model) and self.graph.calls < 2
            with (
                blaming(f"capturing {self.settings.plugins}", CAPTURE_REMEDY)
                if capturing
                else nullcontext()
            ):
                return self.parallel.reduce(self.graph(batch))
        return self.parallel.reduce(self._accumulate(batch))

    def _accumulate(self, batch: Tensor) -> Tensor:
        rank, ranks = self.fabric.global_rank, self.fabric.world_size
        micro_batches = batch.chunk(ranks)[rank].split(self.job.micro_batch_size)
        total, passes = torch.zeros((), device=batch.device), self.perturbations.passes
        for done in range(passes * len(micro_batches)):
            index, number = divmod(done, passes)
            place = rank * len(micro_batches) + index  # among those of all ranks
            if number == 0 and not self.settings.cuda_graphs:  # a graph has one seed a replay
                self._seed_dropout(place)
            with (
                self.parallel.accumulating(more_follow=done < passes * len(micro_batches) - 1),
                self.perturbations.applied(place * len(micro_batches[0]), number),
            ):
                loss = self.parallel.module(micro_batches[index], batch) / passes
                self.fabric.backward(self.scaler.scale(loss * self.parallel.loss_scale))
            total += loss.detach()
        return total

    def _seed_dropout(self, micro_batch: int) -> None:
        if self.settings.model.dropout:
            entropy = np.random.SeedSequence([self.settings.seed, self.step, micro_batch])
            torch.manual_seed(int(entropy.generate_state(1)[0]))

    def update(self) -> tuple[Tensor, float]:
        """Clip, and step the optimisers. Returns the gradient's norm and the learning rate."""
        settings = self.settings.optimizer
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        norm, clip = norm_and_clip(self.model, settings.clip)
        lr = learning_rate(settings, self.step, self.settings.train.steps)
        # The scaler looks for an overflow in each optimiser's own gradients, before clipping.
        overflowed = self.scaler.is_enabled() and len(self.optimizers) > 1 and not norm.isfinite()
        for optimizer in [] if overflowed else self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * group.get("lr_scale", 1)
            self.scaler.step(optimizer, clip)
        self.scaler.update()
        if self.fp8:
            self.fp8.update(self.fabric.world_size)
        if self.graph is None:  # a graph overwrites its gradients in place
            self.model.zero_grad()
        return norm, lr

    def validate(self) -> Record:
        share = (self.job.micro_batch_size, self.fabric.global_rank, self.fabric.world_size)
        scores = self.objective.validate(self.job.validation, *share)
        self.best.consider(self.step, scores)
        return scores

    def weights(self) -> Record:
        """Whole. Like `state_dict`, it is for every rank to call."""
        return sharding.gathered(self.model.state_dict())

    def state_dict(self) -> Record:
        return {
            "step": self.step,
            "global_step": self.step,
            "state_dict": sharding.gathered(self.objective.state_dict()),
            "optimizer_states": [sharding.gathered(each.state_dict()) for each in self.optimizers],
            "scaler": self.scaler.state_dict(),
            "fp8": self.fp8 and self.fp8.state_dict(),
            "settings": self.settings.as_dict(),
            "tokenizer": self.job.corpus.tokenizer.to_json(),
            **self.job.task.spec.to_stored(),
            "best": self.best.kept,
            "data_fingerprint": self.job.corpus.fingerprint,
        }

    def load_state_dict(self, checkpoint: Record) -> None:
        self.step, self.best.kept = checkpoint["step"], checkpoint.get("best")
        sharding.load_weights(self.objective, checkpoint["state_dict"])
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            sharding.load_optimizer(optimizer, state)
        if self.fp8 and checkpoint.get("fp8"):
            self.fp8.load_state_dict(checkpoint["fp8"])
        if checkpoint["scaler"]:
            self.scaler.load_state_dict(checkpoint["scaler"])
