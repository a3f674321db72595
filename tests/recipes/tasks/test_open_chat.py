"""Chat with an open model: its own template, which of its tokens are learned, and its export."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import gatefuse
from gatefuse.recipes.data.tokens.open_tokenizer import OpenTokenizer
from gatefuse.recipes.tasks.chat import Chat
from preparing import corpus_of
from running import metric, read_json, train

pytest.importorskip("transformers")
from open_tokenizers import CHATML, END_OF_TURN, WITH_TOOLS, in_transformers, text_folder

GREEDY = {"temperature": 0, "max_new_tokens": 8}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"maxItems": 2}}}]
ADD = {"name": "add", "arguments": {"a": 1, "b": 2.5, "c": "3"}}
CALLING = [
    {"role": "user", "content": "Sum?"},
    {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": ADD}]},
    {"role": "tool", "content": "3.5", "name": "add"},
    {"role": "assistant", "content": "3.5 it is"},
]
# As Qwen3's, it keeps only the last answer's reasoning.
FORGETFUL = CHATML.replace(
    "{{ m.content }}",
    "{% if loop.last and m.role == 'assistant' %}({{ m.reasoning_content }}){% endif %}"
    "{{ m.content }}",
)
# As Mistral's, it has no roles and no generation prompt.
INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% elif m.role == 'assistant' %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)


def messages(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


def write(*rows):
    Path("chat.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "chat.jsonl"


def chat_folder(template=CHATML, **keys):
    return text_folder(Path("open"), template, **{"eos": END_OF_TURN} | keys)


def examples(folder, row, seq_len=400, **options):
    """The documents of the batches as text, with what is learned in «»."""
    file = write(row)
    corpus = corpus_of(file, OpenTokenizer.load(folder), valid=file, task="chat", **options)
    texts = []
    for tokens, targets in np.concatenate([*Chat().held_out(corpus, seq_len, None).batches(9)]):
        starts = np.flatnonzero(tokens < 0)[1:]
        tokens = np.where(tokens < 0, ~tokens, tokens)
        for ids, wanted in zip(np.split(tokens, starts), np.split(targets, starts), strict=True):
            if len(ids) > 1:  # or it is padding
                assert ((wanted[:-1] == ids[1:]) | (wanted[:-1] == -100)).all()
                texts.append(shown(corpus.tokenizer, ids, np.append(False, wanted[:-1] >= 0)))
    return sorted(texts, key=len)


def shown(tokenizer, ids, is_learned):
    pieces = [tokenizer.model.decode([token], skip_special_tokens=False) for token in ids.tolist()]
    text = "".join(f"«{p}»" if on else p for p, on in zip(pieces, is_learned, strict=True))
    return text.replace("»«", "").replace("<|im_start|>", "<").replace("<|im_end|>", ">")


@pytest.mark.parametrize("bos", [False, True])
def test_only_answers_and_their_stop_token_are_learned_with_no_generation_markers(bos):
    talk = messages("assistant\nHi", "Hi", "b", "unlearned", "c", "d", "unanswered")
    talk[3]["weight"] = 0
    assert examples(chat_folder(bos=bos), {"messages": talk, "system": "s"}) == [
        "<system\ns>\n<user\nassistant\nHi>\n<assistant\n«Hi>»\n<user\nb>\n"
        "<assistant\nunlearned>\n<user\nc>\n<assistant\n«d>»"
    ]


def test_template_with_no_generation_prompt_learns_what_follows_the_question():
    found = examples(chat_folder(INSTRUCT), {"messages": messages("a", "Hi", "b", "c")})
    assert found == ["<[INST] a [/INST]« Hi>»[INST] b [/INST]« c>»"]


@pytest.mark.parametrize("as_text", [False, True])
def test_tool_calls_are_learned_with_their_numbers_and_tool_results_are_not(as_text):
    talk = json.loads(json.dumps(CALLING))
    if as_text:
        talk[1]["tool_calls"][0]["function"]["arguments"] = json.dumps(ADD["arguments"])
    assert examples(chat_folder(WITH_TOOLS), {"messages": talk, "tools": TOOLS}) == [
        f"<tools\n{json.dumps(TOOLS)}>\n<user\nSum?>\n<assistant\n«<call>{json.dumps(ADD)}>»\n"
        "<tool\n3.5>\n<assistant\n«3.5 it is>»"
    ]


def test_template_that_rewrites_earlier_turns_gives_each_answer_its_own_prompt():
    talk = messages("a", "b", "c", "d")
    talk[1]["reasoning_content"] = "hm"
    assert examples(chat_folder(FORGETFUL), {"messages": talk}) == [
        "<user\na>\n<assistant\n«(hm)b>»",
        "<user\na>\n<assistant\nb>\n<user\nc>\n<assistant\n«()d>»",
    ]


def test_token_that_would_span_the_prompt_and_the_answer_is_split():
    found = examples(chat_folder(), {"messages": messages("a", "\nb")})
    assert found == ["<user\na>\n<assistant\n«\nb>»"]


def test_date_in_a_template_is_the_same_on_any_day():
    folder = chat_folder("{{ strftime_now('%d %b %Y') }}" + CHATML)
    assert examples(folder, {"messages": messages("a", "b")})[0].startswith("01 Jan 2025<user")


def test_conversation_is_cut_by_the_sequence_and_by_the_token_limit():
    folder, row = chat_folder(), {"messages": messages("a", "bcdefgh")}
    assert examples(folder, row, seq_len=22) == ["<user\na>\n<assistant\n«bc»"]
    assert examples(folder, row, max_tokens=23) == ["<user\na>\n<assistant\n«bc»"]
    file = write(row)
    corpus = corpus_of(file, OpenTokenizer.load(folder), valid=file, task="chat")
    with pytest.raises(gatefuse.UserError, match="reaches an answer within 19 tokens"):
        Chat().batches(corpus, 19, 1, 0)


@pytest.mark.parametrize(
    ("template", "row", "wanted"),
    [
        (CHATML.replace("assistant\n", "assistant\n<think>"), {}, "does not start with the prompt"),
        (CHATML.replace("<|im_end|>", "."), {}, "ends it with no stop token"),
        (CHATML.partition("{% if")[0], {}, "ignores add_generation_prompt"),
        (INSTRUCT.replace("%} {{", "%}{{ eos_token }}{{"), {}, "a stop token comes before"),
        (
            CHATML,
            {"messages": messages("a", "b<|im_end|>c")},
            "line 1, message 2: .* holds the stop",
        ),
        (CHATML, {"tools": TOOLS}, "line 1: .* no place for its tools"),
        (CHATML, {"messages": CALLING}, "line 1, message 2: .* no place for its tool_calls"),
        (INSTRUCT, {"system": "s"}, "message 1: .* no place for its text, in the role system"),
        (WITH_TOOLS, {"tools": "add"}, "line 1: its tools must be a list"),
        (WITH_TOOLS, {"documents": ["a"]}, "line 1: .* no place for its documents"),
        ("{{ raise_exception('no, thanks') }}", {}, "template fails on it: no, thanks"),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "",
)
def test_what_cannot_be_located_or_would_be_lost_is_refused(template, row, wanted):
    with pytest.raises(gatefuse.UserError, match=wanted):
        examples(chat_folder(template), {"messages": messages("a", "b")} | row)


def answer_in_transformers(folder, talk, **options):
    model, tokenizer = in_transformers(folder)
    inputs = tokenizer.apply_chat_template(
        talk, add_generation_prompt=True, return_tensors="pt", **options
    )
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=GREEDY["max_new_tokens"])
    text = tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return text.rstrip("\ufffd")


def test_chat_gives_the_greedy_answers_of_transformers():
    folder = chat_folder(WITH_TOOLS, bos=True)
    model = gatefuse.load(folder, "eager")
    wanted = answer_in_transformers(folder, CALLING[:1], tools=TOOLS)
    assert model.chat(CALLING[:1], tools=TOOLS, **GREEDY) == wanted != ""
    questions = ["a", "a longer one"]
    wanted = [answer_in_transformers(folder, messages(each)) for each in questions]
    assert model.generate(questions, **GREEDY) == wanted


def test_chat_refuses_tools_that_the_model_would_not_see(trained):
    with pytest.raises(gatefuse.UserError, match="no place for its tools"):
        gatefuse.load(chat_folder(), "eager").chat(messages("a"), tools=TOOLS)
    with pytest.raises(gatefuse.UserError, match=r"message 2: .* no place for its tool_calls"):
        gatefuse.load("open", "eager").chat(CALLING[:3])
    with pytest.raises(gatefuse.UserError, match="tools are for"):
        gatefuse.load(trained, "eager").generate("a", tools=TOOLS)


def tuning(small, folder, *rows):
    file = write(*rows)
    data = (f"data.train={file}", f"data.valid={file}", "data.split=position", "train.seq_len=64")
    return (*small, "recipe=finetune", "finetune.task=chat", f"checkpoint={folder}", *data)


def test_packed_conversations_have_the_loss_of_transformers_on_each_alone(small):
    folder = chat_folder()
    talks = [messages("a", "Hi"), messages("b", "the"), messages("a", "b", "c", "d")]
    arguments = tuning(small, folder, *({"messages": talk} for talk in talks))
    model, tokenizer = in_transformers(folder)
    losses = []
    for talk in talks:
        for end in range(2, len(talk) + 1, 2):
            ids = torch.tensor(tokenizer.apply_chat_template(talk[:end])["input_ids"][:-1])
            count = len(tokenizer(talk[end - 1]["content"]).input_ids) + 1
            logits = model(ids[None]).logits[0, -count - 1 : -1]
            losses += torch.nn.functional.cross_entropy(logits, ids[-count:], reduction="none")
    evaluated = train(*arguments, "recipe=evaluate", "run_dir=scores")
    wanted = float(torch.stack(losses).mean())
    assert read_json(evaluated / "evaluation.json")["val_loss"] == pytest.approx(wanted, abs=1e-4)


def test_tokenizer_survives_checkpoints_and_model_folders_and_is_exported_unchanged(small):
    folder = chat_folder()
    (folder / "tokenizer.model").write_bytes(bytes(range(256)))
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(WITH_TOOLS)
    rows = [{"messages": messages("a", "b")}, {"messages": CALLING[:2], "tools": [{}]}]
    arguments = tuning(small, folder, *rows)
    run_dir = train(*arguments, "train.seq_len=120", "run_dir=run")
    names = {"tokenizer.json", "tokenizer_config.json", "tokenizer.model", "chat_template.jinja"}
    names |= {"generation_config.json", "additional_chat_templates/tool_use.jinja"}
    checkpoint = min((run_dir / "checkpoints").iterdir())
    for start in (run_dir, checkpoint):
        train("recipe=export", f"checkpoint={start}", "run_dir=out")
        for name in names:
            assert Path("out", name).read_bytes() == (folder / name).read_bytes()

    losses = metric(run_dir)
    folder.rename("moved")
    train(*arguments, "train.seq_len=120", "train.steps=8", "run_dir=run")
    assert metric(run_dir)[:6] == losses and len(metric(run_dir)) == 8


@pytest.mark.parametrize(
    "keys",
    [{"special": (), "bos": True}, {"template": CHATML}],
    ids=["no template and no markers", "a template that ends in no stop token"],
)
def test_base_model_learns_to_answer_and_stop_also_in_transformers(small, keys):
    folder = text_folder(Path("base"), **keys)
    assert gatefuse.load(folder, "eager").objective.task.name == "pretrain"
    arguments = tuning(small, folder, {"messages": messages("a", "Hi")})
    length = ("train.steps=40", "train.validate_every=40", "train.checkpoint_every=40")
    run_dir = train(*arguments, *length, "train.batch_size=1", "optimizer.lr=0.03", "run_dir=run")
    assert gatefuse.load(run_dir, "eager").chat(messages("a"), **GREEDY) == "Hi"
    exported = train("recipe=export", f"checkpoint={run_dir}", "run_dir=out")
    assert answer_in_transformers(exported, messages("a")) == "Hi"
