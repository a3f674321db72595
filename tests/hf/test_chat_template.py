"""The chat template gives the ids that training saw, for every family of tokenizer."""

import json
import random
from pathlib import Path

import jinja2
import numpy as np
import pytest
import transformers
from packaging.version import Version
from transformers import AutoTokenizer

import gatefuse
from gatefuse.models import LanguageModel, ModelConfig
from gatefuse.recipes.config.task import TaskSpec
from gatefuse.recipes.data.tokens.markers import CHAT
from gatefuse.recipes.folders.model import StoredModel
from gatefuse.recipes.tasks.chat import Chat
from preparing import corpus_of
from tokenizer_families import CHAT_FAMILIES

MASKS_PAST_DROPPED_SPACES = Version(transformers.__version__) >= Version("5.27")
WORDS = [
    "a",
    "the",
    "cat",
    "é",
    "語",
    "🙂",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\r",
    "\t",
    "\xa0",
    "▁",
    "<",
    "'",
]
WORDS += [*CHAT, "<|endoftext|>", "</s>", "<s>", "<unk>", "[SEP]", "<think>", "{{ 1 }}", "\\n"]
FLAGS = [
    {},
    {},
    {"weight": 1},
    {"weight": 0},
    {"loss": False},
    {"train": False},
    {"tool_calls": []},
]


def conversation(choose):
    def text():
        return "".join(choose.choices(WORDS, k=choose.randint(0, 5)))

    def content():
        return choose.choice([text(), [{"type": "text", "text": text()} for _ in range(2)]])

    roles = choose.choices(["system", "developer", "user", "assistant"], k=choose.randint(1, 4))
    messages = [{"role": role, "content": content()} | choose.choice(FLAGS) for role in roles]
    return [*messages, {"role": "assistant", "content": f"{text()}a{text()}"}]


def in_transformers(tokenizer):
    config = ModelConfig(width=16, layers=1, mlp_width=16, pooled_every=0)
    stored = StoredModel(Path("model"), config, "gated", tokenizer, 32, TaskSpec("chat"))
    stored.save(LanguageModel(config, tokenizer.vocab_size).state_dict())
    return AutoTokenizer.from_pretrained("model")


@pytest.mark.parametrize("family", CHAT_FAMILIES)
def test_template_gives_the_ids_and_the_targets_of_training(family):
    talks = [conversation(random.Random(seed)) for seed in range(300)]
    Path("a.jsonl").write_text("".join(json.dumps({"messages": talk}) + "\n" for talk in talks))
    corpus = corpus_of("a.jsonl", CHAT_FAMILIES[family], valid="a.jsonl", task="chat")
    documents = Chat().held_out(corpus, 1024, None).documents
    tokenizer = in_transformers(corpus.tokenizer)
    for number, talk in enumerate(talks):
        tokens, targets = documents.example(number, documents.tokens(number))
        got = tokenizer.apply_chat_template(talk, return_assistant_tokens_mask=True)
        assert got["input_ids"] == tokens.tolist(), talk
        if family != "word_piece" or MASKS_PAST_DROPPED_SPACES:
            assert np.array_equal(got["assistant_masks"][1:], targets[:-1] != -100), talk


@pytest.mark.parametrize("family", CHAT_FAMILIES)
def test_model_reads_the_prompt_that_the_template_gives(family):
    tokenizer = in_transformers(CHAT_FAMILIES[family].with_markers(CHAT))
    model, read = gatefuse.load("model", "eager", "cpu"), []
    model.model.embedding.register_forward_hook(lambda _, x, y: read.append(x[0][0].tolist()))
    for seed in range(5):
        talk = conversation(random.Random(seed))[:-1]
        model.chat(talk, max_new_tokens=1)
        wanted = tokenizer.apply_chat_template(talk, add_generation_prompt=True)
        assert read.pop() == wanted["input_ids"]


@pytest.mark.parametrize("family", CHAT_FAMILIES)
def test_markers_change_no_id_of_a_text_and_are_added_once(family):
    plain = CHAT_FAMILIES[family]
    chat = plain.with_markers(CHAT)
    texts = ["".join(random.Random(seed).choices(WORDS[:-12], k=6)) for seed in range(200)]
    assert all(map(np.array_equal, chat.encode(texts), plain.encode(texts)))
    assert chat.with_markers(CHAT).to_json() == chat.to_json()


@pytest.mark.parametrize(
    ("fields", "options", "named"),
    [
        ({"tool_calls": [{"id": "1"}]}, {}, "tool_calls"),
        ({"reasoning_content": "hm"}, {}, "reasoning_content"),
        ({"content": [{"type": "image"}]}, {}, "parts of type text"),
        ({"content": None}, {}, "needs a text"),
        ({"role": "tool"}, {}, "the role"),
        ({}, {"tools": [{"name": "f"}]}, "tools"),
    ],
)
def test_template_refuses_what_it_would_drop(fields, options, named):
    tokenizer = in_transformers(CHAT_FAMILIES["of_bytes"].with_markers(CHAT))
    with pytest.raises(jinja2.TemplateError, match=named):
        tokenizer.apply_chat_template([{"role": "assistant", "content": "a"} | fields], **options)
