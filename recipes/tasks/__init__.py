"""What a model is trained for: a file a task, with its rows, its loss and its scores."""

from .classify import Classify
from .next_token import NextToken
from .task import Task

BY_RECIPE: dict[str | None, type[Task]] = {"pretrain": NextToken, "finetune": Classify}


def stored_task(labels: list[str]) -> Task:
    """The task of a model folder."""
    return Classify(labels) if labels else NextToken()
