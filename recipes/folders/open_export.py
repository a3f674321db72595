"""A language model as one of transformers' own classes, which vLLM and llama.cpp take too."""

import shutil
from pathlib import Path

from tokenizers import Tokenizer as Backend
from tokenizers.processors import TemplateProcessing

from ..base import atomic
from ..base.formats import Record
from ..data.tokens.open_tokenizer import OpenTokenizer
from . import open_config, open_weights
from .model import StoredModel


def standard_config(stored: StoredModel) -> Record | None:
    """Its `config.json`: that of the model it came from, if any. None if no such class fits it."""
    if stored.task.has_head:
        return None
    vocab_size, is_tied = stored.tokenizer.vocab_size, stored.config.tied_head
    if stored.source:
        return stored.source["config"] | {"vocab_size": vocab_size, "tie_word_embeddings": is_tied}
    config = open_config.standard_config(stored.config, vocab_size, stored.seq_len)
    return config and config | _token_ids(stored)


def write(stored: StoredModel, config: Record, weights: Record, folder: Path) -> None:
    atomic.write_json(folder / "config.json", config)
    open_weights.write(folder, weights, stored.config, config["dtype"])
    for shard in folder.glob("*.safetensors"):  # which the library leaves to their owner alone
        shutil.copymode(folder / "config.json", shard)
    if isinstance(stored.tokenizer, OpenTokenizer):
        stored.tokenizer.save(folder)
    else:
        _write_own_tokenizer(stored, folder)


def _token_ids(stored: StoredModel) -> Record:
    end = stored.tokenizer.end_of_text
    stops = stored.to_config()["eos_token_id"]
    return {"bos_token_id": end, "eos_token_id": stops, "pad_token_id": end}


def _write_own_tokenizer(stored: StoredModel, folder: Path) -> None:
    """It starts each text with the end-of-text token, as training does."""
    tokenizer, chats = stored.tokenizer, stored.task.name == "chat"
    backend = Backend.from_str(tokenizer.to_json())
    end = backend.id_to_token(tokenizer.end_of_text)
    backend.post_processor = TemplateProcessing(
        single=[end, "$A"], pair=[end, "$A", "$B"], special_tokens=[(end, tokenizer.end_of_text)]
    )
    atomic.write_text(folder / "tokenizer.json", backend.to_str())
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **dict.fromkeys(("bos_token", "eos_token", "pad_token"), end),
        "padding_side": "left",
        "split_special_tokens": not chats,  # a template gives its markers as text
        "model_input_names": ["input_ids", "attention_mask"],
    }
    atomic.write_json(folder / "tokenizer_config.json", settings)
    atomic.write_json(folder / "generation_config.json", _token_ids(stored))
    if chats:
        atomic.write_text(folder / "chat_template.jinja", tokenizer.chat_template())
