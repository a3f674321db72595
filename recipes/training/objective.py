"""The model of a job, and its loss on rows of packed documents."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels import select
from ...models import Classifier, LanguageModel
from ..data.batches import IGNORED
from ..job import Job
from ..settings import TrainerSettings

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def default_precision(settings: TrainerSettings) -> str:
    if settings.accelerator != "gpu":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def initial_model(job: Job, **backends: str) -> LanguageModel:
    """Built on the CPU, so that a seed gives the same weights on every device."""
    torch.manual_seed(job.settings.seed)
    ops = select(**backends or job.settings.kernels.per_op())
    sizes = (job.settings.model, job.corpus.tokenizer.vocab_size)
    model: LanguageModel
    if job.labels:
        model = Classifier(*sizes, len(job.labels), ops=ops)
        model.requires_grad_(not job.settings.finetune.head_only).head.requires_grad_()
    else:
        model = LanguageModel(*sizes, ops=ops)
    model.activation_checkpointing = job.settings.activation_checkpointing
    if job.start:
        job.start.load_weights(model, job.labels)
    return model


@dataclass(frozen=True)
class Objective:
    model: LanguageModel
    end_of_text: int
    dtype: torch.dtype

    @property
    def device(self) -> torch.device:
        return self.model.embedding.weight.device

    def autocast(self) -> torch.autocast:
        """With no cache: a pass casts each weight once, and a graph must hold its own casts."""
        narrow = self.dtype.itemsize == 2
        return torch.autocast(self.device.type, self.dtype, enabled=narrow, cache_enabled=False)

    def losses(self, rows: Tensor, reduction: str) -> Tensor:
        """`rows` is `[B, 2, T]`: tokens and targets."""
        tokens, targets = rows[:, 0].contiguous(), rows[:, 1].contiguous()
        with self.autocast():
            return self.model.loss(tokens, targets, tokens == self.end_of_text, reduction)

    def compile_kernels(self, rows: Tensor) -> None:
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.model.ops.compile_ahead(lambda: torch.autograd.grad(self.losses(rows, "sum"), weights))

    def share(self, rows: Tensor, batch: Tensor) -> Tensor:
        """What `rows` add to the mean loss of `batch`, so that every token weighs the same."""
        return self.losses(rows, "sum") / (batch[:, 1] != IGNORED).sum().clamp(min=1)
