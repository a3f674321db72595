"""Lightning Fabric on this job's devices. It only joins the ranks that torchrun has started."""

import contextlib
import gc
import logging
import warnings
from collections.abc import Iterator

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.fabric.strategies import DDPStrategy

from ..base.errors import OutOfMemory, UserError
from ..base.formats import Record
from .job import Job


@contextlib.contextmanager
def fabric_for(job: Job) -> Iterator[Fabric]:
    """Also explains a lack of memory."""
    for name in ("lightning.fabric", "lightning.pytorch"):  # Fabric writes to both
        logging.getLogger(name).setLevel(logging.ERROR)
    for module in ("lightning", "torch._inductor", "torch._dynamo"):
        warnings.filterwarnings("ignore", module=module)
    trainer = job.settings.trainer
    # Naming the environment keeps Fabric from probing for SLURM and MPI.
    environment = TorchElasticEnvironment() if trainer.is_distributed else LightningEnvironment()
    fabric = Fabric(num_nodes=trainer.num_nodes, plugins=environment, **_placement(job))
    fabric.launch()
    torch.compiler.reset()
    try:
        yield fabric
    except torch.OutOfMemoryError:
        remedy = "lower train.micro_batch_size, which leaves the results as they are"
        if job.micro_batch_size == 1:
            remedy = "set activation_checkpointing=true, or lower train.seq_len"
        raise OutOfMemory(
            f"out of memory at train.micro_batch_size={job.micro_batch_size} and "
            f"train.seq_len={job.settings.train.seq_len}: {remedy}"
        ) from None


def clear_memory(device: torch.device) -> None:
    """Keeps what ran before out of this run's figures."""
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def _placement(job: Job) -> Record:
    trainer = job.settings.trainer
    gpus = torch.cuda.device_count()
    placement: Record = {"accelerator": job.settings.device, "devices": trainer.devices}
    options: Record = {"gradient_as_bucket_view": True}
    if trainer.accelerator == "gpu" and trainer.strategy == "ddp_gloo":  # ranks may share a GPU
        shared = [torch.device("cuda", rank % gpus) for rank in range(trainer.devices)]
        options |= {"parallel_devices": shared, "process_group_backend": "gloo"}
        placement["devices"] = "auto" if trainer.is_distributed else 1
    elif trainer.accelerator == "gpu" and trainer.devices > gpus:
        raise UserError(f"trainer.devices is {trainer.devices}, but there are {gpus} GPUs")
    return placement | {"strategy": DDPStrategy(**options) if trainer.is_distributed else "auto"}
