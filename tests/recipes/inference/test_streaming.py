"""Text comes back as it went in, for every family of tokenizer."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gatefuse
from gatefuse.models import generation
from gatefuse.recipes.inference.streaming import TextStream
from running import train
from tokenizer_families import FAMILIES

every_family = pytest.mark.parametrize("family", FAMILIES)


def streamed(tokenizer, follows_text, tokens):
    stream = TextStream(tokenizer, follows_text)
    return "".join(map(stream.step, tokens)) + stream.finish()


@every_family
@settings(max_examples=150)
@given(data=st.data())
def test_stream_of_any_tokens_equals_decoding_them_at_once(family, data):
    tokenizer = FAMILIES[family]
    one = st.integers(0, tokenizer.vocab_size - 1).map(lambda token: [token])
    text = st.text("a é語🙂\t.").map(lambda text: tokenizer.encode([text])[0].tolist())
    tokens = [token for run in data.draw(st.lists(one | text, max_size=8)) for token in run]
    tokens += tokenizer.encode(["a"])[0].tolist()  # so that no character is cut
    prompt = data.draw(st.sampled_from(["", "the cat"]))
    whole = tokenizer.decode([*tokenizer.encode([prompt])[0].tolist(), *tokens])
    assert prompt + streamed(tokenizer, bool(prompt), tokens) == whole


@pytest.mark.parametrize("family", ["byte_level", "byte_fallback"])
def test_end_drops_a_cut_character_and_nothing_else(family):
    tokens = FAMILIES[family].encode(["a 漢字"])[0].tolist()
    assert streamed(FAMILIES[family], False, tokens) == "a 漢字"
    assert streamed(FAMILIES[family], False, tokens[:-1]) == "a 漢"


@every_family
def test_text_never_becomes_a_special_token(family):
    tokenizer = FAMILIES[family].with_markers(["<|pair|>"])
    unknown = {tokenizer.id_of("<unk>"), tokenizer.id_of("[UNK]")}
    (ids,) = tokenizer.encode(["a</s> </s> [SEP] <|endoftext|><|pair|>"])
    assert not set(ids.tolist()) & tokenizer.special_ids - unknown
    if family != "word_piece":
        assert tokenizer.decode(tokenizer.encode(["a</s>b"])[0].tolist()) == "a</s>b"


def test_tabs_and_returns_are_printed_as_they_are(trained, monkeypatch, capsys):
    monkeypatch.setattr(generation.Decoder, "continuations", lambda *_: ([b] for b in b"\tb\r\n"))
    capsys.readouterr()
    train("recipe=generate", "kernels=eager", f"checkpoint={trained}", "prompt=a\t ")
    assert capsys.readouterr().out == "a\t \tb\r\n\n"


def test_many_prompts_are_generated_a_batch_at_a_time(trained):
    model, sizes = gatefuse.load(trained, "eager"), []
    prompts, greedy = ["a", "the gate", "sca"] * 50, {"max_new_tokens": 2, "temperature": 0}
    with model.model.embedding.register_forward_hook(lambda _, x, y: sizes.append(len(x[0]))):
        texts = model.generate(prompts, **greedy)
    assert max(sizes) == 64
    assert texts == model.generate(prompts[:3], batch_size=1, **greedy) * 50


def test_short_prompts_are_not_padded_to_a_long_one(trained):
    model, read = gatefuse.load(trained, "eager"), []
    prompts = ["a"] * 30 + ["the gate " * 100] + ["sca"] * 30
    with model.model.embedding.register_forward_hook(lambda _, x, y: read.append(x[0].numel())):
        texts = model.generate(prompts, max_new_tokens=1, temperature=0)
    assert sum(read) < 10_000 < 61 * 900
    for number in (0, 30, 60):
        assert texts[number] == model.generate(prompts[number], max_new_tokens=1, temperature=0)
