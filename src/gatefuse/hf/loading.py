"""`gatefuse.hf.load`: whatever `checkpoint=` takes, as a transformers model."""

import json
from pathlib import Path

import torch
import transformers

from ..recipes.data.tokens.open_tokenizer import GENERATION, OpenTokenizer
from .causal_lm import GatefuseForCausalLM
from .config import GatefuseConfig


def load(name: str | Path, kernels: str = "eager") -> GatefuseForCausalLM:
    """A language model, on the CPU and in fp32, for `Trainer` and peft.

    `name` is an open model's hub name or folder, or a run or a model folder of gatefuse's.
    `kernels="fused"` needs the model on a GPU by the time that it runs.
    """
    from ..recipes.folders.model import StoredModel  # it imports the libraries for data

    stored = StoredModel.open(name)
    if stored.task.has_head:
        raise ValueError(f"{name} has a task's head: use AutoModelForSequenceClassification")
    config = stored.to_config()
    with torch.device("meta"):  # which spares the random start
        model = GatefuseForCausalLM(GatefuseConfig(kernels, **config))
    for module in model.modules():
        if any(weight.is_meta for weight in module.parameters(recurse=False)):
            module.to_empty(device="cpu", recurse=False)
    model.tie_weights()  # type: ignore[operator]
    stored.load_weights(model, stored.task)
    model.mark_loaded()
    if isinstance(stored.tokenizer, OpenTokenizer) and GENERATION in stored.tokenizer.files:
        settings = json.loads(stored.tokenizer.files[GENERATION])
        model.generation_config = transformers.GenerationConfig.from_dict(settings)
    return model.eval()
