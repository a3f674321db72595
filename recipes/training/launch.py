"""Starts the training loop: in this process, or in one process for each device."""

from ..base import machine, processes
from ..base.errors import ProcessDied, UserError
from ..base.formats import Record
from ..config import plugins
from ..config.settings import Settings
from .job import Job


def launch(job: Job) -> Record:
    """Returns the run's summary."""
    trainer = job.settings.trainer
    if trainer.world_size == 1 or machine.torchrun_layout():
        from .loop import train  # only now, so that a mistake in the data is reported at once

        return train(job)[-1]
    if trainer.num_nodes > 1:
        raise UserError("trainer.num_nodes is over 1: start each node with torchrun")
    try:
        return processes.call(_run_rank, job.settings, ranks=trainer.devices)
    except ProcessDied as error:
        advice = f"To resume from the last checkpoint, give run_dir={job.folder}"
        raise ProcessDied(f"{error}\n{advice}" if job.folder.checkpoints() else error) from None


def _run_rank(settings: Settings) -> Record:
    plugins.load(settings)
    return launch(Job.prepare(settings))
