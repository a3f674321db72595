"""`Trainer`, gradient checkpointing and peft."""

import copy
import re

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import gatefuse
from comparison import DEVICE, assert_close
from model_folders import row
from running import ROOT

TEXT = row("the gate holds")
TEXTS = ["the gate holds", "a", "scan", "slowly forgets", "it", "the state", "a token"]
CLASSES = [0, 1, 1, 0, 1, 0, 0]


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


def trainer_for(model, tokenizer, labels=None, **options):
    rows = [dict(tokenizer(text)) for text in TEXTS]
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    if labels:
        rows = [each | {"labels": label} for each, label in zip(rows, labels, strict=True)]
        collator = transformers.DataCollatorWithPadding(tokenizer)
    plain = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "max_steps": 1}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    arguments = transformers.TrainingArguments("trainer", **plain | quiet | options)
    return transformers.Trainer(model, arguments, collator, rows, rows, tokenizer)


def flat(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


@pytest.mark.parametrize(
    "labels",
    [None, *(pytest.param(each, marks=pytest.mark.full) for each in (CLASSES, [0.5] * 7))],
    ids=["text", "classes", "numbers"],
)
def test_accumulated_steps_give_the_gradient_of_one_batch(folders, gated, tokenizer, labels):
    if labels:
        gated = AutoModelForSequenceClassification.from_pretrained(
            folders["gated"], num_labels=len(set(labels))
        )
    moves = []
    for size, steps in ((8, 1), (2, 4)):
        sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": steps}
        trainer = trainer_for(model := copy.deepcopy(gated), tokenizer, labels, **sizes)
        trainer.train()
        moves.append(flat(model) - flat(gated))
    assert_close(*moves, 1e-3)
    result = trainer.predict(trainer.train_dataset[:3])
    assert len(result.predictions) == 3
    assert result.metrics["test_loss"] > 0


@pytest.mark.full
def test_trainer_resumes_a_classifier_with_its_head(folders, tokenizer):
    ends = []
    for checkpoint in (None, "trainer/checkpoint-1"):
        model = AutoModelForSequenceClassification.from_pretrained(folders["gated"])
        options = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}
        trainer_for(model, tokenizer, CLASSES, **options).train(checkpoint)
        ends.append(model.score.weight)
    assert_close(*ends)


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=pytest.mark.full)])
def test_checkpointing_runs_blocks_twice_for_the_same_gradients(model, reentrant):
    model.train()(TEXT, labels=TEXT).loss.backward()
    wanted, calls = [weight.grad for weight in model.parameters()], []
    model.zero_grad()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.blocks[0].register_forward_pre_hook(lambda *_: calls.append(1))
    model(TEXT, labels=TEXT).loss.backward()
    assert len(calls) == 2
    for weight, gradient in zip(model.parameters(), wanted, strict=True):
        assert_close(weight.grad, gradient)


def test_lora_on_all_linear_trains_reloads_and_merges(peft, folder, model):
    before = model(TEXT).logits
    tuned = peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", target_modules="all-linear"))
    tuned(TEXT, labels=TEXT).loss.backward()
    adapters = {name: w for name, w in tuned.named_parameters() if "lora_B" in name}
    assert sum(".mlp." in name for name in adapters) == 6
    for weight in adapters.values():
        assert weight.grad.any()
        weight.data -= weight.grad
    wanted = tuned(TEXT).logits
    assert not torch.allclose(wanted, before, atol=1e-2)
    tuned.save_pretrained("adapter")
    again = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), "adapter")
    assert_close(again(TEXT).logits, wanted)
    text = again.generate(TEXT, max_new_tokens=3)
    again.merge_and_unload().save_pretrained("merged")
    merged = AutoModelForCausalLM.from_pretrained("merged")
    assert_close(merged(TEXT).logits, wanted, 1e-4)
    assert torch.equal(merged.generate(TEXT, max_new_tokens=3), text)


def test_loading_an_adapter_leaves_the_weights_alone(peft, gated):
    model, config = copy.deepcopy(gated), peft.LoraConfig(target_modules=["up"])
    config.init_lora_weights = False
    (tuned := peft.get_peft_model(gated, config)).save_pretrained("adapter")
    model.load_adapter("adapter")
    assert_close(model(TEXT).logits, tuned(TEXT).logits)


def test_lora_example_of_the_docs_teaches_the_model_to_stop(peft, trained):
    page = (ROOT / "docs/transformers.md").read_text("utf-8")
    (example,) = re.findall(r"```python\n(from peft.*?)```", page, re.S)
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained / "model")
    names = {"model": AutoModelForCausalLM.from_pretrained(trained / "model")}
    longer = example.replace("max_steps=2", "max_steps=200, learning_rate=0.02, use_cpu=True")
    names["tokenizer"] = tokenizer
    exec(longer, names)
    before, after = (
        gatefuse.load(folder, "eager").generate(names["texts"], temperature=0, max_new_tokens=4)
        for folder in (trained, "runs/merged")
    )
    assert all(before) and after == ["", ""]


def test_lora_classifier_trains_and_saves_its_head(peft, folders):
    def base():
        return AutoModelForSequenceClassification.from_pretrained(folders["gated"])

    tuned = peft.get_peft_model(base(), peft.LoraConfig("SEQ_CLS", target_modules="all-linear"))
    tuned(TEXT, labels=torch.tensor([1])).loss.backward()
    assert tuned.score.modules_to_save.default.weight.grad.any()
    tuned.save_pretrained("adapter")
    assert_close(peft.PeftModel.from_pretrained(base(), "adapter")(TEXT).logits, tuned(TEXT).logits)


def test_soft_prompt_trains_and_generates_and_a_prefix_is_refused(peft, gated):
    """peft gives a whole text as embeddings, and generated tokens as ids, which may be copied."""
    text, options = TEXT[:, 1:], {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}
    with pytest.raises(ValueError, match="prefix tuning"):
        peft.get_peft_model(copy.deepcopy(gated), peft.PrefixTuningConfig(**options))(text)
    tuned = peft.get_peft_model(gated, peft.PromptTuningConfig(**options))
    tuned(text, labels=text).loss.backward()
    assert tuned.prompt_encoder.default.embedding.weight.grad.any()
    more = {"output_logits": True, "return_dict_in_generate": True}
    new = tuned.generate(text, attention_mask=torch.ones_like(text), max_new_tokens=3, **more)
    assert_close(new.logits[0], tuned(text).logits[:, -1])
    gated.pointer.gate_bias.data.fill_(200)
    new = tuned.generate(text, attention_mask=torch.ones_like(text), max_new_tokens=3, **more)
    assert_close(new.logits[-1], tuned(new.sequences[:, :-1]).logits[:, -1])


@pytest.mark.full
def test_trainer_lowers_the_loss_with_lora_in_bf16(peft, folder, tokenizer):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    tuned = peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", target_modules="all-linear"))
    options = {"bf16": True, "gradient_checkpointing": True, "max_steps": 8}
    trainer = trainer_for(tuned, tokenizer, **options)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before - 0.05


@pytest.mark.full
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lora_on_fused_kernels_has_eagers_gradients(peft, folder, dtype):
    gradients, text = [], TEXT.to(DEVICE)
    for kernels in ("fused", "eager"):
        model = AutoModelForCausalLM.from_pretrained(folder, kernels=kernels, dtype=dtype)
        torch.manual_seed(0)
        config = peft.LoraConfig("CAUSAL_LM", target_modules="all-linear")
        tuned = peft.get_peft_model(model, config).to(DEVICE)
        tuned(text, labels=text).loss.backward()
        gradients.append(
            torch.cat([w.grad.flatten() for w in tuned.parameters() if w.requires_grad])
        )
        assert tuned.generate(text, max_new_tokens=2).shape[1] == text.shape[1] + 2
    assert_close(*gradients, 1e-4 if dtype == torch.float32 else 0.2)
