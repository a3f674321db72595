"""`recipe=evaluate`: the scores of a model's own task on any data, and on public benchmarks."""

from pathlib import Path

from . import tasks
from .base import atomic, machine
from .base.errors import UserError
from .base.formats import VERSIONS, Record
from .base.terminal import say
from .config.arguments import given_for, listed
from .config.settings import Settings
from .config.task import TaskSpec
from .data.loading import is_plain_text, note_doubts
from .data.mixture import Data, corpora_of
from .data.origins import as_in_run, load_held_out
from .folders.model import StoredModel
from .folders.run import RunFolder
from .inference.loading import load_for
from .reporting.scores import report_benchmarks, scores_table
from .reporting.tables import show
from .tasks.drawing import with_part_to_score
from .tasks.mixing import by_source, held_out_of
from .tasks.task import Task


def run(settings: Settings) -> Record:
    model = StoredModel.open(str(settings.checkpoint))
    options = settings.evaluate
    folder = RunFolder.at(settings.run_dir).expecting("evaluation.json")
    model.check_pairs(settings.data)
    if options.tasks and model.task.has_head:
        raise UserError(f"evaluate.tasks are for language models, and {model.path} has a head")
    task, data = _task_and_data(settings, model)
    scored = with_part_to_score(data, settings.train.validation_part, options.max_tokens, "tokens")
    validation = held_out_of(task, scored, model.seq_len, options.max_tokens)
    for corpus in corpora_of(data):
        part = "the held-out part of " if len(corpus.train.tokens) else ""
        say(f"Data: {len(corpus.valid.tokens):,} tokens, {part}{corpus.name}")
    note_doubts(data)
    task.note_omissions(by_source(validation), [])

    if options.tasks:
        from .inference import harness  # lm-eval is optional

        benchmarks = harness.load_tasks(listed(options.tasks))
    loaded = load_for(settings, model)
    objective = loaded.objective
    objective.task = task
    size = settings.train.rows_per_pass or objective.decoder.rows_per_pass(model.seq_len)
    scores = objective.validate(validation, size)
    results = {
        "format_version": VERSIONS["evaluation"],
        "checkpoint": str(model.path),
        "seq_len": model.seq_len,
        "kernels": objective.model.ops.backends,
        "data_fingerprint": data.fingerprint,
        "versions": machine.versions(),
        **scores,
        **task.further_scores(scores, objective, by_source(validation), options),
    }
    if options.tasks:
        results["tasks"] = harness.run_tasks(loaded, model, benchmarks, options, settings.seed)
    atomic.write_json(folder.claim("evaluation.json"), results)
    task.report(results, folder.path)
    show(scores_table(results))
    if options.tasks:
        report_benchmarks(results, settings, folder.path)
    say(f"\nevaluation.json and the plots are in {folder}")
    return results


def _task_and_data(settings: Settings, model: StoredModel) -> tuple[Task, Data]:
    """On plain text, a chat model is scored as a language model, which shows what it forgot."""
    task = tasks.stored_task(model.task)
    cache = Path(str(settings.cache_dir))
    if model.task.name == "chat" and is_plain_text(task.columns(settings.data), cache):
        task = tasks.stored_task(TaskSpec())
    wanted = task.columns(settings.data)
    if not (model.origins or model.open_weights):
        wanted = as_in_run(wanted, model.run_settings(), given_for(settings))
    return task, load_held_out(wanted, model.tokenizer, cache, model.origins)
