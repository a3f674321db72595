"""`recipe=finetune`: train a classifier on the mean of each document's hidden states."""

from .base.formats import Record
from .config.settings import Settings
from .training.job import Job
from .training.launch import launch


def run(settings: Settings) -> Record:
    return launch(Job.prepare(settings))
