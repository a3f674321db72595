"""What a model is trained for: a file a task, with its sequences, its loss and its scores."""

from ..config.settings import Settings
from ..config.task import TaskSpec
from .chat import Chat
from .classify import Classify
from .multilabel import MultiLabel
from .next_token import NextToken
from .regress import Regress
from .task import Task

KINDS: tuple[type[Task], ...] = (NextToken, Classify, MultiLabel, Regress, Chat)
BY_NAME = {kind.name: kind for kind in KINDS}


def kind_for(settings: Settings, recipe: str | None) -> type[Task]:
    return BY_NAME[settings.finetune.task if recipe == "finetune" else NextToken.name]


def stored_task(spec: TaskSpec) -> Task:
    return BY_NAME[spec.name](spec)
