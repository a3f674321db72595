"""Model folders of random weights, in which every layer matters, with no training to wait for."""

import torch
import yaml

from gatefuse.models import Classifier, LanguageModel, ModelConfig
from gatefuse.recipes.config.task import TaskSpec
from gatefuse.recipes.data.tokens.tokenizer import Tokenizer
from gatefuse.recipes.folders.model import StoredModel
from running import ROOT

ARCHITECTURES = ["gated", "means", "recurrent", "transformer"]
END = 256  # of text
SIZES = {"width": 16, "layers": 3, "mlp_width": 16, "pooled_every": 2, "pooled_head_dim": 8}
REACH = {
    "pooled_chunk": 2,
    "pooled_window": 3,
    "pooled_local": 3,
    "pooled_top": 1,
    "attention_window": 4,
    "pointer_reach": 6,
}


def random_folder(path, architecture="gated", labels=(), **keys):
    """Its heads reach so few tokens that a short text goes past them."""
    layers = yaml.safe_load((ROOT / f"configs/architecture/{architecture}.yaml").read_text())
    own = layers.get("model", {})
    without_pointer = {"pointer_reach": 0} if own.get("pointer_reach") == 0 else {}
    config = ModelConfig(**SIZES | own | REACH | without_pointer | keys)
    torch.manual_seed(0)
    model = Classifier(config, 257, len(labels)) if labels else LanguageModel(config, 257)
    for weight in model.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    if model.pointer:
        model.pointer.gate_bias.data.zero_()  # so that it copies
    task = TaskSpec("classify", list(labels)) if labels else TaskSpec()
    StoredModel(path, model.config, architecture, Tokenizer.of_bytes(), 32, task).save(
        model.state_dict()
    )
    return path


def row(text):
    return torch.tensor([[END, *text.encode()]])
