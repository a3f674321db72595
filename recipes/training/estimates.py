"""What a step costs in time and memory, by arithmetic. `trial.py` measures the same.

The constants are fitted to fused steps on an H200, at widths from 256 to 2,048. An H100 is up to a
tenth slower. Another device is taken to be slower in all things as its peak is lower.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...kernels import select
from ...models import LanguageModel, ModelConfig
from ...models.flops import flops_per_token
from ...models.roles import roles_of
from ..base import gpus
from ..config.plugins import blaming
from ..config.settings import Settings
from ..tasks.task import Task

H100 = gpus.called("H100")
NO_GPU = gpus.Gpu("CPU", tflops=1, gigabytes=16, precision="fp32")  # a guess, as for a laptop
TFLOPS_A_MULTIPROCESSOR = 2  # of a GPU that is not listed: an RTX 4090 has 1.3, and an A100 2.9

# An activation is one channel of one token in one block.
MATMUL_MFU = {"fp8": 1.19, "bf16": 0.66, "fp16": 0.66, "fp32": 0.045}  # of the 16-bit peak
SECONDS_AN_ACTIVATION = {"fused": 32e-12, "compiled": 110e-12, "eager": 500e-12}
SECONDS_A_TOKEN = 50e-9  # in the loss and the pointer, whatever the width
SECONDS_A_PARAMETER = 27e-12  # in the optimiser
SECONDS_A_PARAMETER_AND_CHANNEL = 12e-15  # in its Newton-Schulz matmuls
SHORTEST_STEP = 1.3e-3  # the host's part of one
BYTES_AN_ACTIVATION = {"fp8": 25, "bf16": 35, "fp16": 35, "fp32": 70}
MORE_MEMORY = {"fused": 1, "compiled": 2, "eager": 4}
LOSS_BYTES = 0.5 * 2**30

# These are assumed.
USABLE_MEMORY = 0.8  # a CUDA graph's pool and fragmentation take the rest
LINK_BYTES_A_SECOND = 350e9  # between H100s
DISK_BYTES_A_SECOND = 300e6
SAMPLED_SHARE = 0.25  # of the vocabulary, until `train.sampled_classes=auto` is decided
START_SECONDS = 30  # imports, and compiling from a cold cache


class Costs(NamedTuple):
    """Of a run on its devices. The times are in seconds."""

    step: float  # the mean over the run
    validation: float  # with its sample of text
    save: float
    start: float  # from now until the steps run at their pace
    peak_memory_bytes: int | None  # of one GPU
    checkpoint_bytes: int
    is_measured: bool
    saves_best: bool = False  # after each validation; known once the steps are

    @property
    def ending(self) -> float:
        """After the last step. `model/` and `best/` are together no larger than a checkpoint."""
        return self.validation + 2 * self.save


def device_of(settings: Settings) -> gpus.Gpu:
    if settings.planned_gpu:
        return gpus.called(settings.planned_gpu)
    if settings.device != "cuda":
        return NO_GPU
    own = torch.cuda.get_device_properties(0)
    tflops = TFLOPS_A_MULTIPROCESSOR * own.multi_processor_count
    unlisted = gpus.Gpu(own.name, tflops, own.total_memory / 1e9, str(settings.precision))
    return gpus.BY_NAME.get(own.name, unlisted)


def micro_batch_sizes(share: int) -> list[int]:
    """Those that divide a device's `share` of the sequences, the largest first."""
    return [size for size in range(share, 0, -1) if share % size == 0]


@dataclass(frozen=True)
class Estimate:
    """For a model with no weights, trained as `settings` say, but at any batch size."""

    settings: Settings
    model: LanguageModel
    parameters: int
    state_bytes: int  # the weights and the optimiser's state
    flops: float  # for each token

    @classmethod
    def of(cls, settings: Settings, config: ModelConfig, task: Task, vocab_size: int) -> "Estimate":
        with blaming("building the model"), torch.device("meta"):
            model = task.model(config, vocab_size, select())
        task.set_up(model, settings)
        roles, state_bytes = roles_of(model), 0
        for name, weight in model.named_parameters():
            in_adamw = settings.optimizer.name == "adamw" or roles[name] != "matrix"
            moments = 2 if in_adamw else 1
            state_bytes += weight.nbytes * (1 + moments if weight.requires_grad else 1)

        train = settings.train
        flops, classes = flops_per_token(model, train.seq_len), train.sampled_classes
        if classes == "auto" and not settings.checkpoint:
            classes = round(SAMPLED_SHARE * vocab_size)
        if isinstance(classes, int):
            saved = flops - flops_per_token(model, train.seq_len, classes)
            flops -= (1 - train.full_softmax_fraction) * saved
        parameters = sum(weight.numel() for weight in model.parameters())
        return cls(settings, model, parameters, state_bytes, flops)

    @property
    def block_parameters(self) -> int:
        return sum(weight.numel() for weight in self.model.blocks.parameters())

    @property
    def _kernels(self) -> str:
        if self.settings.kernels.default == "fused":
            return "fused"
        return "compiled" if self.settings.compile else "eager"

    def step_seconds(self, batch_size: int) -> float:
        settings = self.settings
        devices = settings.trainer.world_size
        passes = batch_size * settings.train.seq_len / devices * self._seconds_a_token()
        if settings.activation_checkpointing:
            passes *= 4 / 3
        reducing = 2 * (devices - 1) / devices * 2 * self.parameters / LINK_BYTES_A_SECOND
        updating = SECONDS_A_PARAMETER + self.model.config.width * SECONDS_A_PARAMETER_AND_CHANNEL
        on_h100 = passes + reducing + self.parameters * updating
        return max(on_h100 * H100.tflops / device_of(settings).tflops, SHORTEST_STEP)

    def _seconds_a_token(self) -> float:
        """Forward and backward, on an H100."""
        config = self.model.config
        matmuls = self.flops / (MATMUL_MFU[str(self.settings.precision)] * H100.tflops * 1e12)
        activations = config.width * config.layers * SECONDS_AN_ACTIVATION[self._kernels]
        return matmuls + activations + SECONDS_A_TOKEN

    def peak_memory(self, micro_batch_size: int) -> int:
        settings, config = self.settings, self.model.config
        each = BYTES_AN_ACTIVATION[str(settings.precision)] * MORE_MEMORY[self._kernels]
        a_channel = each * config.layers
        if settings.activation_checkpointing:  # one block's, and every block's two inputs
            a_channel = each + 4 * config.layers
        activations = micro_batch_size * settings.train.seq_len * config.width * a_channel
        with_gradients = self.state_bytes + 4 * self.parameters
        shards = settings.trainer.world_size if settings.trainer.shards else 1
        return round(activations + with_gradients / shards + LOSS_BYTES)

    def fits(self, micro_batch_size: int) -> bool:
        usable = USABLE_MEMORY * device_of(self.settings).gigabytes * 1e9
        return self.peak_memory(micro_batch_size) <= usable

    def largest_micro_batch(self, share: int) -> int | None:
        """None if not even one sequence fits."""
        return next(filter(self.fits, micro_batch_sizes(share)), None)

    def costs(self, micro_batch_size: int, validation_tokens: int) -> Costs:
        train = self.settings.train
        step = self.step_seconds(train.batch_size)
        forward_only = step / 2  # a third of the work, but in no CUDA graph, and never in fp8
        return Costs(
            step=step,
            validation=forward_only * validation_tokens / (train.batch_size * train.seq_len),
            save=self.state_bytes / DISK_BYTES_A_SECOND,
            start=START_SECONDS,
            peak_memory_bytes=self.peak_memory(micro_batch_size),
            checkpoint_bytes=self.state_bytes,
            is_measured=False,
        )
