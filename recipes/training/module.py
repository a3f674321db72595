"""The Lightning module. One Lightning batch is one optimiser step, micro-batches included.

Optimisation is manual: the automatic loop replays batches on a resume, and refuses to clip for
a fused optimiser.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor

from ..graphs import Replayed, replayed_passes
from ..job import Job
from .objective import DTYPES, Objective, initial_model
from .optimizer import build_optimizers, learning_rate


class Learner(LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.job, self.settings = job, job.settings
        self.model = initial_model(job)
        if self.settings.compile:
            self.model.compile_layers()
        dtype = DTYPES[str(self.settings.precision)]
        self.objective = Objective(self.model, job.corpus.tokenizer.end_of_text, dtype)
        self.on_gpu_run = job.execution == "gpu"
        self.scaler = torch.GradScaler(
            "cuda" if self.on_gpu_run else "cpu", enabled=dtype == torch.float16
        )
        self.graphed: Replayed[Tensor] | None = None
        self.warm = False
        self.step = 0  # optimiser steps done

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return build_optimizers(self.model, self.settings.optimizer, self.settings.cuda_graphs)

    def train_dataloader(self) -> Iterator[Tensor]:
        """Endless, from the restored step. Every rank gets the whole batch, and takes its slice."""
        for step in itertools.count(self.step):
            batch = torch.from_numpy(self.job.batches[step])
            yield batch.pin_memory() if self.on_gpu_run else batch

    def training_step(self, batch: Tensor) -> dict[str, Any]:
        self.step += 1
        loss = self._gradients(batch)

        optimizers, settings = self.trainer.optimizers, self.settings.optimizer
        for optimizer in optimizers:
            self.scaler.unscale_(optimizer)
        weights = list(self.model.parameters())
        norm = torch.nn.utils.get_total_norm([w.grad for w in weights if w.grad is not None])
        if settings.clip is not None:
            torch.nn.utils.clip_grads_with_norm_(weights, settings.clip, norm)
        rate = learning_rate(settings, self.step, self.settings.train.steps)
        # The scaler looks for an overflow in each optimiser's own gradients, before clipping.
        overflowed = self.scaler.is_enabled() and len(optimizers) > 1 and not norm.isfinite()
        for optimizer in [] if overflowed else optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            self.scaler.step(optimizer)
        self.scaler.update()
        if self.graphed is None:
            self.model.zero_grad()
        return {"loss": loss, "grad_norm": norm, "lr": rate}

    def _gradients(self, batch: Tensor) -> Tensor:
        if not self.warm:
            self.objective.compile_kernels(batch[: self.job.micro_batch_size])
            self.warm = True
        if not self.settings.cuda_graphs:
            return self._passes(batch)
        if self.graphed is None:
            self.graphed = replayed_passes(self._passes, self.model, batch)
        self._seed_dropout(0)
        return self.graphed(batch)

    def _passes(self, batch: Tensor) -> Tensor:
        """Accumulate this rank's gradients, and return its share of the batch's mean loss."""
        strategy, ranks = self.trainer.strategy, self.trainer.world_size
        micro_batches = batch.chunk(ranks)[self.global_rank].split(self.job.micro_batch_size)
        total = torch.zeros((), device=batch.device)
        for index, rows in enumerate(micro_batches):
            if not self.settings.cuda_graphs:  # a graph takes one seed, before its replay
                self._seed_dropout(self.global_rank * len(micro_batches) + index)
            share = self.objective.share(rows, batch)
            with contextlib.ExitStack() as stack:
                if isinstance(strategy, ParallelStrategy) and index < len(micro_batches) - 1:
                    stack.enter_context(strategy.block_backward_sync())
                self.manual_backward(self.scaler.scale(share * ranks))  # DDP takes the ranks' mean
            total += share.detach()
        return total

    def _seed_dropout(self, micro_batch: int) -> None:
        if self.settings.model.dropout:
            entropy = np.random.SeedSequence([self.settings.seed, self.step, micro_batch])
            torch.manual_seed(int(entropy.generate_state(1)[0]))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(step=self.step, global_step=self.step, scaler=self.scaler.state_dict())

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.step = checkpoint["step"]
        if checkpoint["scaler"]:
            self.scaler.load_state_dict(checkpoint["scaler"])
