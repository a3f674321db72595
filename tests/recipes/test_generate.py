"""Generation and evaluation of a trained language model."""

import json
import math
from collections import Counter
from pathlib import Path

import pytest
import torch

import gatefuse
from comparison import DEVICE
from gatefuse.models import generation
from gatefuse.models.sampling import Sampling
from running import json_lines, read_json, train

PROMPTS = ["the gate holds a token slowly forgets the", "", "caf"]
GREEDY = {"temperature": 0, "max_new_tokens": 20}


@pytest.fixture(scope="module")
def loaded(trained):
    return gatefuse.load(trained, "eager")


def by_rereading(loaded, prompt, count, process=lambda ids, logits: logits):
    tokens = [256, *prompt.encode()]
    for _ in range(count):
        ids = torch.tensor([tokens], device=DEVICE)
        logits, _ = loaded.model.next_logits(ids)
        tokens.append(int(process(ids, logits[:, -1]).argmax()))
    return bytes([*tokens[1:], 256][: [*tokens[1:], 256].index(256)]).decode(errors="ignore")


def test_greedy_batch_of_unequal_prompts_equals_rereading_each_prefix(loaded, monkeypatch):
    monkeypatch.setattr(generation, "PREFILL_TOKENS", 33)
    texts = loaded.generate(PROMPTS, **GREEDY)
    assert len(set(texts)) == 3
    for prompt, text in zip(PROMPTS, texts, strict=True):
        assert prompt + text == by_rereading(loaded, prompt, 20)
        assert text == loaded.generate(prompt, **GREEDY)


def test_fused_kernels_generate_the_same(trained, loaded):
    options = GREEDY | {"max_new_tokens": 4}
    fused = gatefuse.load(trained, "fused")
    assert fused.generate(PROMPTS[0], **options) == loaded.generate(PROMPTS[0], **options) != ""


def test_seed_fixes_the_sample(loaded):
    first, again, other = (loaded.generate(["the "] * 4, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert len(set(first)) > 1


def test_nothing_asked_gives_nothing(loaded):
    assert loaded.generate([]) == []
    assert loaded.generate(["a", "b"], max_new_tokens=0) == ["", ""]


@pytest.mark.parametrize(
    ("sampling", "wanted"),
    [
        (Sampling(1, None, None), [1, 4, 2, 3]),
        (Sampling(0.5, None, None), [1, 16, 4, 9]),
        (Sampling(1, 2, None), [0, 4, 0, 3]),
        (Sampling(1, 99, 0.75), [0, 4, 2, 3]),
        (Sampling(1, None, 1e-9), [0, 1, 0, 0]),
        (Sampling(1, None, None, min_p=0.6), [0, 4, 0, 3]),
        (Sampling(0.5, None, None, min_p=0.6), [0, 1, 0, 0]),
        (Sampling(1e-300, None, None), [0, 1, 0, 0]),
    ],
    ids=str,
)
def test_sampling_draws_from_the_tokens_it_should(sampling, wanted):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(20000, 4)
    drawn = Counter(sampling.choose(logits, torch.Generator().manual_seed(0))[:, 0].tolist())
    assert set(drawn) == {token for token, weight in enumerate(wanted) if weight}
    for token, count in drawn.items():
        assert count / 20000 == pytest.approx(wanted[token] / sum(wanted), abs=0.015)


def test_stream_holds_back_the_parts_of_a_character(loaded, monkeypatch):
    script = [[byte] for byte in "é🙂a語".encode()]
    monkeypatch.setattr(generation.Decoder, "continuations", lambda *args: iter(script))
    assert list(loaded.stream("日本語の")) == ["é", "🙂", "a", "語"]
    assert loaded.generate("", max_new_tokens=8) == "é🙂a"


@pytest.mark.parametrize("penalty", [0.5, 2.0])
def test_repetition_penalty_is_that_of_transformers_in_a_padded_batch(loaded, penalty):
    penalise = pytest.importorskip("transformers").RepetitionPenaltyLogitsProcessor(penalty)
    texts = loaded.generate(PROMPTS, repetition_penalty=penalty, **GREEDY)
    assert texts != loaded.generate(PROMPTS, **GREEDY)
    for prompt, text in zip(PROMPTS, texts, strict=True):
        assert prompt + text == by_rereading(loaded, prompt, 20, penalise)


@pytest.mark.parametrize(
    ("stops", "wanted"),
    [
        ("b c", "ab c"),
        (["never", "é"], "ab cé"),
        ("xa", "a"),  # it begins in the prompt
        ("x", "ab cé\nx"),  # the prompt's own does not count
        ("never", "ab cé\nxy"),
    ],
    ids=str,
)
def test_text_ends_with_a_stop_string(loaded, monkeypatch, stops, wanted):
    script = [[byte, ord("z")] for byte in "ab cé\nxy".encode()]
    monkeypatch.setattr(generation.Decoder, "continuations", lambda *args: iter(script))
    assert loaded.generate(["x", "z"], stop_strings=stops) == [wanted, "z" * len(script)]
    script = [step[:1] for step in script]
    assert "".join(loaded.stream("x", stop_strings=stops)) == wanted


def test_command_takes_the_penalty_min_p_and_stop_strings(trained, loaded):
    whole = loaded.generate("the", repetition_penalty=2, **GREEDY)
    given = ("generate.min_p=1", "generate.repetition_penalty=2", "generate.stop_strings=[' ',zz]")
    job = ("recipe=generate", "kernels=eager", "precision=fp32", f"checkpoint={trained}")
    (row,) = gatefuse.run(*job, *given, "prompt=the")["rows"]
    assert row["text"] == whole[: whole.index(" ") + 1]


def test_empty_stop_string_is_refused(loaded):
    with pytest.raises(gatefuse.UserError, match="stop_strings"):
        loaded.generate("a", stop_strings=["a", ""])


@pytest.mark.parametrize(
    "option", ["temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens"]
)
def test_bad_option_is_named(loaded, option):
    with pytest.raises(ValueError, match=option):
        loaded.generate("a", **{option: -1})


@pytest.mark.parametrize("prompt", ["café, a=${b} [bold]\n'c'", '"the"', "null", "007"])
def test_prompt_arrives_as_typed_and_only_text_is_printed(trained, loaded, capsys, prompt):
    capsys.readouterr()
    options = ("generate.temperature=0", "generate.max_new_tokens=20", "precision=fp32")
    train("recipe=generate", "kernels=eager", f"checkpoint={trained}", *options, f"prompt={prompt}")
    assert capsys.readouterr().out == prompt + loaded.generate(prompt, **GREEDY) + "\n"
    assert not Path("runs").exists()


def test_file_of_prompts_gives_a_file_of_texts(trained, loaded):
    Path("prompts.json").write_text(json.dumps(PROMPTS), encoding="utf-16")
    options = ("generate.top_k=1", "generate.max_new_tokens=20", "generate.batch_size=2")
    given = (f"checkpoint={trained}", "prompt_file=prompts.json", "precision=fp32")
    rows = json_lines(
        train("recipe=generate", *given, *options, "run_dir=out") / "generations.jsonl"
    )
    assert [row["prompt"] for row in rows] == PROMPTS
    assert [row["text"] for row in rows] == loaded.generate(PROMPTS, **GREEDY)


def test_evaluation_of_the_held_out_part_repeats_the_run(small, trained):
    given = ("recipe=evaluate", f"checkpoint={trained}", "evaluate.max_tokens=150", "run_dir=out")
    results, summary = (
        read_json(train(*small, *given) / "evaluation.json"),
        read_json(trained / "summary.json"),
    )
    for key in ("val_loss", "val_bits_per_byte"):
        assert results[key] == pytest.approx(summary[key], abs=1e-5)
    assert results["val_perplexity"] == pytest.approx(math.exp(summary["val_loss"]), rel=1e-4)


def test_loss_by_position_restarts_at_documents_and_passes_the_trained_length(
    trained, loaded, monkeypatch
):
    monkeypatch.setattr(generation, "PREFILL_TOKENS", 50)
    texts = ["the gate holds " * 7, "a scan"]
    Path("valid.json").write_text(json.dumps(texts))
    given = ("data=files", "data.valid=valid.json", "cache_dir=cache", "precision=fp32")
    run_dir = train("recipe=evaluate", f"checkpoint={trained}", *given, "run_dir=out")
    buckets = read_json(run_dir / "evaluation.json")["by_position"]
    assert [bucket["last"] for bucket in buckets] == [1, 2, 4, 8, 16, 32, 64, 128]
    rows = [[256, *texts[0].encode(), 256], [256, *texts[1].encode()]]
    rows = [torch.tensor([row], device=DEVICE) for row in rows]
    alone = [loaded.model.loss(row[:, :-1], row[:, 1:], None, "none")[0].detach() for row in rows]
    for bucket in buckets:
        losses = torch.cat([each[bucket["first"] - 1 : bucket["last"]] for each in alone])
        assert (bucket["tokens"], bucket["loss"]) == pytest.approx(
            (len(losses), float(losses.mean())), abs=1e-4
        )
    assert (run_dir / "loss_by_position.png").read_bytes().startswith(b"\x89PNG")
