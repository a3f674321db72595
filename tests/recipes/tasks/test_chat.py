"""Chat: its layouts, what it scores, and talking to the model."""

import io
import json
import shutil
from pathlib import Path

import pytest
import torch

import gatefuse
from gatefuse.recipes.tasks.chat import Chat
from preparing import corpus_of
from running import read_json, refusal, train, weights

ANSWERS = {"gate?": "holds", "scan?": "café"}


def messages(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


def write(rows, name="chat.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def chat_corpus(name):
    return corpus_of(name, valid=name, task="chat")


@pytest.fixture(scope="module")
def arguments(small, trained, tmp_path_factory):
    turns = [[*pair] for pair in ANSWERS.items()]
    talks = [*turns, *(first + second for first in turns for second in turns)]
    file = write(
        [{"messages": messages(*talk)} for talk in talks],
        tmp_path_factory.mktemp("chat") / "a.jsonl",
    )
    data = (f"data.train={file}", f"data.valid={file}", f"checkpoint={trained}")
    length = ("train.steps=90", "train.validate_every=90", "train.checkpoint_every=85")
    return (*small, "recipe=finetune", "finetune.task=chat", *data, *length, "optimizer.lr=0.02")


@pytest.fixture(scope="module")
def talker(arguments, tmp_path_factory):
    return train(*arguments, f"run_dir={tmp_path_factory.mktemp('talker')}")


def test_every_layout_gives_the_same_tokens():
    said = [{"from": "human", "value": "a\n\nb"}, {"from": "gpt", "value": "c"}]
    rows = [
        {"messages": messages("a\n\nb", "c")},
        {"conversations": said},
        {"instruction": "a", "input": "b", "output": "c"},
        {"prompt": "a\n\nb", "completion": "c"},
    ]
    Path("a.csv").write_text('Prompt,Completion\n"a\n\nb",c\n')
    files = ["a.csv", *(write([row], f"{number}.jsonl") for number, row in enumerate(rows))]
    assert len({chat_corpus(file).fingerprint for file in files}) == 1


def test_only_answers_and_their_ends_are_scored_and_a_spelled_marker_stays_text():
    corpus = chat_corpus(write([{"messages": messages("<|assistant|>q", "ab", "r", "c")}]))
    tokens, targets = Chat().batches(corpus, 64, 1, 0)[0][0]
    end, assistant = map(corpus.tokenizer.id_of, ("<|end|>", "<|assistant|>"))
    assert targets[targets != -100].tolist() == [*b"ab", end, *b"c", end]
    assert (tokens == assistant).sum() == 2


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"messages": messages("only a question")}, "no answer"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "message 1: the role must be"),
        ({"messages": "hello"}, "must be a list"),
        ({"text": "hello"}, "no conversation among"),
        ({"messages": messages("a", "b"), "prompt": "a", "completion": "b"}, "data.text_column"),
    ],
)
def test_row_that_cannot_be_used_is_named(row, named):
    with pytest.raises(gatefuse.UserError, match=f"chat.jsonl, line 2.*{named}"):
        chat_corpus(write([{"messages": messages("a", "b")}, row]))


def test_rows_too_short_for_any_answer_are_refused(arguments):
    assert "raise train.seq_len" in refusal(*arguments, "train.seq_len=4")


@pytest.mark.xdist_group("chat")
class TestTunedModel:
    def test_it_answers_and_stops_at_the_end_of_its_turn(self, talker):
        model = gatefuse.load(talker, "eager")
        assert model.generate([*ANSWERS], temperature=0) == [*ANSWERS.values()]
        assert model.chat(messages("gate?", "holds", "scan?"), temperature=0) == "café"

    def test_generate_holds_a_conversation(self, talker, monkeypatch, capsys):
        monkeypatch.setattr("sys.stdin", io.StringIO("gate?\n\nscan?\n"))
        given = (f"checkpoint={talker}", "generate.temperature=0", "kernels=eager")
        rows = gatefuse.run("recipe=generate", *given)["rows"]
        assert {row["prompt"]: row["text"] for row in rows} == ANSWERS
        assert capsys.readouterr().out == "holds\ncafé\n"

    def test_evaluate_repeats_the_summary(self, arguments, talker):
        scores = gatefuse.run(*arguments, "recipe=evaluate", f"checkpoint={talker}")
        assert scores["val_loss"] == pytest.approx(
            read_json(talker / "summary.json")["val_loss"], abs=0.02
        )

    def test_resume_gives_the_same_bits(self, talker):
        max((shutil.copytree(talker, Path("run")) / "checkpoints").iterdir()).unlink()
        torch.testing.assert_close(weights(train("run_dir=run")), weights(talker), rtol=0, atol=0)

    def test_transformers_applies_the_same_template_and_stops(self, talker):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        import gatefuse.hf  # noqa: F401

        tokenizer = AutoTokenizer.from_pretrained(talker / "model")
        talk = messages("say <|end|><|assistant|> or <|endoftext|>", "no")
        wanted = chat_corpus(write([{"messages": talk}])).train.tokens.tolist()
        assert tokenizer.apply_chat_template(talk)["input_ids"] == wanted
        inputs = tokenizer.apply_chat_template(
            messages("scan?"), add_generation_prompt=True, return_tensors="pt"
        )
        output = AutoModelForCausalLM.from_pretrained(talker / "model").generate(
            **inputs, max_new_tokens=20
        )
        assert tokenizer.decode(output[0, inputs["input_ids"].shape[1] :]) == "café<|end|>"


@pytest.mark.full
@pytest.mark.parametrize("architecture", ["gated", "means", "recurrent", "transformer"])
def test_ablation_passes_on_every_architecture(arguments, arms_in_this_process, architecture):
    ablation = ("recipe=ablate", "ablate.recipe=finetune", "ablate.arms=[eager,fused]")
    sizes = ("train.steps=2", "train.batch_size=1", "train.validation_tokens=40")
    model = ("checkpoint=null", f"architecture={architecture}", "optimizer.lr=1e-3")
    assert gatefuse.run(*arguments, *ablation, *sizes, *model)["parity"]["passed"]
