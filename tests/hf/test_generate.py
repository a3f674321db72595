"""`generate` with the state gives what it gives by reading the whole text for each token."""

import copy
import runpy

import pytest
import torch
from transformers import AutoModelForCausalLM, pipeline

import gatefuse
from comparison import assert_close
from gatefuse.models.registry import MIXERS
from model_folders import END, random_folder, row
from running import ROOT

PROMPTS = ["the gate holds", "a"]
FIVE = {"max_new_tokens": 5, "min_new_tokens": 5}


def logits_of(model, *inputs, **options):
    """A random model tends to repeat one token, so its logits say more than its text."""
    options = {"output_logits": True, "return_dict_in_generate": True, **FIVE, **options}
    torch.manual_seed(0)
    return torch.stack(model.generate(*inputs, **options).logits, dim=1)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_prompts_go_on_as_they_do_alone(model, tokenizer, side):
    inputs = tokenizer(PROMPTS, return_tensors="pt", padding=True, padding_side=side)
    wanted = [logits_of(model, row(prompt), use_cache=False) for prompt in PROMPTS]
    assert_close(logits_of(model, **inputs), torch.cat(wanted))


@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}], ids=str
)
def test_beams_and_samples_follow_their_own_states(model, tokenizer, options):
    inputs = tokenizer(PROMPTS, return_tensors="pt", padding=True)
    wanted = logits_of(model, **inputs, **options, use_cache=False)
    assert_close(logits_of(model, **inputs, **options), wanted)


def test_prompt_comes_as_embeddings_in_chunks_or_partly_cached(model):
    prompt = row(PROMPTS[0])
    wanted, cache = logits_of(model, prompt), model(prompt[:, :6]).past_key_values
    as_embeddings = logits_of(model, inputs_embeds=model.embedding(prompt))
    assert_close(logits_of(model, prompt, prefill_chunk_size=4), wanted)
    assert_close(logits_of(model, prompt, past_key_values=cache), wanted)
    if model.pointer:  # which copies none of the prompt, and all that is generated
        first = model(inputs_embeds=model.embedding(prompt))
        new = as_embeddings[:, :-1, :END].argmax(2)
        wanted = torch.cat(
            [first.logits[:, -1:], model(new, cache=first.past_key_values).logits], 1
        )
    assert_close(as_embeddings, wanted)


def test_no_prompt_starts_a_document(gated):
    assert_close(logits_of(gated), logits_of(gated, row("")))


def test_guidance_keeps_a_cache_of_its_own(gated):
    options = {"guidance_scale": 2.0, "output_scores": True, "return_dict_in_generate": True}
    new = gated.generate(row("the"), negative_prompt_ids=row("a"), max_new_tokens=3, **options)
    texts = (torch.cat([row(start), new.sequences[:, 4:-1]], dim=1) for start in ("the", "a"))
    guided, plain = (gated(text).logits[:, -1].log_softmax(1) for text in texts)
    assert_close(new.scores[-1], 2 * guided - plain)


def test_returned_cache_is_copied_and_carries_a_conversation_on(gated):
    first = gated.generate(row("the"), **FIVE, return_dict_in_generate=True)
    longer = torch.cat([first.sequences, row(" gate")[:, 1:]], dim=1)
    for cache in (copy.deepcopy(first.past_key_values), first.past_key_values):
        assert_close(logits_of(gated, longer, cache=cache), logits_of(gated, longer))
    with pytest.raises(ValueError, match="batch_repeat_interleave"):
        gated.generate(longer, cache=gated(longer[:, :3]).past_key_values, num_beams=2, **FIVE)


def test_drafted_tokens_change_nothing(gated, folders):
    prompt, draft = row("ababab"), AutoModelForCausalLM.from_pretrained(folders["means"])
    draft.generation_config.update(num_assistant_tokens=2, assistant_confidence_threshold=0)
    for options in ({"assistant_model": draft}, {"prompt_lookup_num_tokens": 2}):
        got = logits_of(gated, prompt, **options, min_new_tokens=None)
        assert_close(got, logits_of(gated, prompt))


def test_static_cache_is_refused(gated):
    with pytest.raises(ValueError, match="cache_implementation"):
        gated.generate(row("a"), cache_implementation="static", **FIVE)
    gated.generation_config.cache_implementation = "static"
    with pytest.raises(ValueError, match="DynamicCache"):
        gated.generate(row("a"), **FIVE)


@pytest.mark.parametrize("has_state", [True, False])
def test_plugins_mixer_generates(tmp_path, monkeypatch, has_state):
    monkeypatch.setattr(MIXERS, "plugins", {})
    monkeypatch.setattr(MIXERS, "origins", {})
    shift = runpy.run_path(str(ROOT / "examples/shift.py"))["Shift"]

    class Stateless(torch.nn.Module):
        def __init__(self, config, *, ops):
            super().__init__()
            self.register_buffer("gain", torch.tensor(2.0), persistent=False)
            self.offset = torch.ones(config.width)

        def forward(self, x, resets=None, state=None):
            return self.gain * x.cumsum(1) + self.offset, None

    MIXERS.plugins["shift"] = shift if has_state else Stateless
    folder = random_folder(tmp_path / "model", mixers=["shift"])
    model, ours = (
        AutoModelForCausalLM.from_pretrained(folder),
        gatefuse.load(folder, "eager", "cpu"),
    )
    assert_close(model(row("a b")).logits, ours.model.next_logits(row("a b"))[0])
    wanted = logits_of(model, row("a b"), num_beams=2, use_cache=False)
    assert_close(logits_of(model, row("a b"), num_beams=2), wanted)


@pytest.mark.full
def test_pipeline_gives_our_text(trained):
    writer = pipeline("text-generation", str(trained / "model"), device="cpu")
    options = {"do_sample": False, "return_full_text": False, "max_new_tokens": 6}
    got = [each[0]["generated_text"] for each in writer(PROMPTS, batch_size=2, **options)]
    ours = gatefuse.load(trained, "eager", "cpu")
    assert got == ours.generate(PROMPTS, temperature=0, max_new_tokens=6)
