"""A few words from the model as it stands, to read beside its validation loss."""

import itertools
from dataclasses import replace

import numpy as np
import torch

from ...kernels import select
from ...models import LanguageModel
from ...models.sampling import Sampling
from ..data.mixture import corpora_of
from ..reporting.tracking import Sample
from .state import TrainState

PROMPT_TOKENS, NEW_TOKENS = 12, 48
SAMPLING = Sampling(temperature=0.8, top_k=20, top_p=None)


def can_sample(state: TrainState) -> bool:
    """Under FSDP no rank has the whole model."""
    return state.job.task.name == "pretrain" and not state.settings.trainer.shards


def sample_of(state: TrainState) -> Sample:
    """Continues the start of the held-out text, with the same random numbers at every step."""
    corpus, device = corpora_of(state.job.corpus)[0], state.fabric.device
    prompt = corpus.valid.tokens[1 : 1 + PROMPT_TOKENS].astype(np.int64)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        decoder = replace(state.objective.decoder, model=_eager_view(state))
        given = corpus.tokenizer.document(prompt) if corpus.tokenizer.marks_starts else prompt
        steps = decoder.continuations([given], SAMPLING, state.settings.seed)
        new = [token for (token,) in itertools.islice(steps, NEW_TOKENS)]
    start, whole = (
        corpus.tokenizer.model.decode(ids, skip_special_tokens=False)
        for ids in (prompt.tolist(), prompt.tolist() + new)
    )
    start = start.rstrip("\ufffd")  # the prompt may end inside a character
    return Sample(start, whole.removeprefix(start))


def _eager_view(state: TrainState) -> LanguageModel:
    """Another model on the same weights' memory, which has nothing to compile or capture.

    It shares no fp8 scale, hook or mode with the model that trains.
    """
    job = state.job
    with torch.device("meta"):
        model = job.task.model(job.settings.model, job.corpus.tokenizer.vocab_size, select())
    model.load_state_dict(state.model.state_dict(), assign=True)
    for path, buffer in state.model.named_buffers():  # a state dict may leave some out
        owner, _, name = path.rpartition(".")
        setattr(model.get_submodule(owner), name, buffer.clone())
    for layer in model.all_layers():
        layer.cuda_graphs = False
    return model.requires_grad_(False).eval()
