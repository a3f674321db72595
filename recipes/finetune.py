"""`recipe=finetune`: train a model for a task: labels or a number for a text, or chat."""

from .base.formats import Record
from .config.settings import Settings
from .training.job import Job
from .training.launch import launch


def run(settings: Settings) -> Record:
    return launch(Job.prepare(settings))
