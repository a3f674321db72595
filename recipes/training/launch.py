"""Starts the training loop: in this process, or in one process for each device."""

from collections.abc import Callable

from ..base import machine, processes
from ..base.errors import OutOfMemory, ProcessDied, UserError
from ..base.formats import Record
from ..base.terminal import say
from ..config import plugins
from ..config.arguments import for_shell
from ..config.settings import Settings
from .job import Job

Work = Callable[[Job], Record]  # what each rank does
MANY_TOKENS = 2**16  # a larger micro-batch starts from an estimate, as each failed capture is slow


def _train(job: Job) -> Record:
    from .loop import train  # only now, so that a mistake in the data is reported at once

    _, _, summary = train(job)
    return summary


def launch(job: Job, work: Work = _train) -> Record:
    """Returns the first rank's result. Unless it is given, a micro-batch shrinks until it fits."""
    trainer = job.settings.trainer
    if job.settings.train.micro_batch_size is not None:
        return _start(job, work)
    if trainer.under_torchrun and trainer.world_size > 1:  # no rank can start the others again
        can_try = trainer.accelerator == "gpu" and not trainer.shards
        return _start(job.with_train(micro_batch_size="auto") if can_try else job, work)
    if job.settings.cuda_graphs and job.micro_batch_size * job.settings.train.seq_len > MANY_TOKENS:
        likely = job.planner.estimate(job.settings).largest_micro_batch(job.micro_batch_size)
        job = job.with_train(micro_batch_size=likely or 1)
    while True:
        size = job.micro_batch_size
        try:
            return _start(job, work)
        except OutOfMemory:
            if size == 1:
                raise
        smaller = max(each for each in range(1, size // 2 + 1) if size % each == 0)
        say(f"Out of memory with {size} sequences in a micro-batch; going on with {smaller}")
        job = job.with_train(micro_batch_size=smaller)


def _start(job: Job, work: Work) -> Record:
    trainer = job.settings.trainer
    if trainer.world_size == 1 or machine.torchrun_layout():
        return work(job)
    if trainer.num_nodes > 1:
        raise UserError("trainer.num_nodes is over 1: start each node with torchrun")
    try:
        return processes.call(_run_rank, job.settings, work, ranks=trainer.devices)
    except ProcessDied as error:
        advice = f"To resume from the last checkpoint, give {for_shell('run_dir', job.folder)}"
        raise ProcessDied(f"{error}\n{advice}" if job.folder.checkpoints() else error) from None


def _run_rank(settings: Settings, work: Work) -> Record:
    plugins.load(settings)
    return _start(Job.prepare(settings), work)
