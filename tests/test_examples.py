"""A plugin's layer gets all that a built-in one gets."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from transformers import AutoModelForCausalLM

import gatefuse
import gatefuse.hf
from comparison import DEVICE, assert_close
from ranks import on_ranks
from running import ROOT, metric, read_json, train


class Example(NamedTuple):
    choice: str
    matrix: str  # a linear layer of its own
    roles: dict


EXAMPLES = {
    "shift": Example("model.mixers=[shift,recurrence]", "blocks.0.mixer.project", {}),
    "experts": Example("model.mlps=[swiglu,moe]", "blocks.1.mlp.experts.3.down", {}),
    "value_table": Example(
        "model.mixers=[value_table,recurrence]",
        "blocks.0.mixer.out",
        {"blocks.0.mixer.table.weight": "table"},
    ),
}
FUSED_CASTS = ("kernels.norm=fused", "kernels.swiglu=fused")  # eager ones leave no peaks
SPARSE = """
import torch
from gatefuse.models import register_mlp

@register_mlp("sparse")
class Sparse(torch.nn.Module):
    def __init__(self, config, *, ops):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(8))

    def forward(self, x, *, context):
        y, chosen = torch.zeros_like(x), context.tokens % 8
        for number in chosen.unique().tolist():
            y[chosen == number] = self.experts[number](x[chosen == number])
        return y
"""
CPU = "trainer.accelerator=cpu"
gpu, full = pytest.mark.gpu, pytest.mark.full


def arguments_of(name, small):
    plugin = f"plugins=[{ROOT}/examples/{name}.py]"
    return (*small, plugin, EXAMPLES[name].choice, "optimizer=tuned", "optimizer.lr=0.02")


def last_checkpoint(run_dir):
    return torch.load(max((run_dir / "checkpoints").iterdir()))


def assert_same_metrics(got, wanted, tolerance, rerouted=0.0):
    """`rerouted` is the share of tokens that rounding may send to another expert."""
    first = json.loads((wanted / "metrics.jsonl").read_text().splitlines()[0])
    for name in ["val/loss", *(key for key in first if key.startswith(("train/", "layers/")))]:
        absolute = tolerance + (rerouted if name == "layers/busiest" else 0)
        assert metric(got, name) == pytest.approx(metric(wanted, name), tolerance, absolute), name


@pytest.fixture(scope="module")
def sharded(small, tmp_path_factory):
    """Each example's run on two ranks under FSDP, from one launch."""
    folder = tmp_path_factory.mktemp("sharded")
    common = (CPU, "trainer.strategy=fsdp", "train.micro_batch_size=1")
    jobs = [(*arguments_of(n, small), *common, f"run_dir={folder / n}") for n in EXAMPLES]
    (folder / "sparse.py").write_text(SPARSE)
    sparse = (*small, *common, f"plugins=[{folder}/sparse.py]", "model.mlps=[sparse]")
    jobs += [(*sparse, f"trainer.strategy={s}", f"run_dir={folder / s}") for s in ("ddp", "fsdp")]
    assert "refused" not in on_ranks(jobs, folder=folder)
    return folder


@pytest.mark.xdist_group("examples")
@pytest.mark.parametrize("name", EXAMPLES)
def test_example_gets_fp8_muon_fsdp_decoding_and_transformers(name, small, sharded):
    example, arguments = EXAMPLES[name], arguments_of(name, small)
    run_dir = train(*arguments)

    stored = last_checkpoint(run_dir)
    assert "momentum_buffer" in stored["optimizer"]["state"][f"{example.matrix}.weight"]
    for weight, role in example.roles.items():
        assert stored["roles"][weight] == role
        assert "exp_avg" in stored["optimizer"]["state"][weight]

    # Muon orthogonalises in bf16. A step has 160 tokens.
    assert_same_metrics(sharded / name, run_dir, 5e-3, rerouted=1 / 160)

    short = (*arguments, "train.steps=2", "train.batch_size=1", "train.validation_tokens=9")
    in_fp8 = train(*short, "precision=fp8", *FUSED_CASTS)
    assert last_checkpoint(in_fp8)["fp8"]["peaks"][example.matrix]["gradient"] > 0
    assert metric(in_fp8) == pytest.approx(metric(train(*short)), abs=0.05)

    loaded = gatefuse.load(run_dir, "eager")
    tokens = torch.tensor([[256, *b"the gate"]], device=DEVICE)
    for _ in range(8):
        logits = loaded.model.next_logits(tokens)[0]
        tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], dim=1)
    wanted = loaded.tokenizer.decode(tokens[0, 9:].tolist())
    assert loaded.generate("the gate", temperature=0, max_new_tokens=8) == wanted

    theirs = AutoModelForCausalLM.from_pretrained(run_dir / "model").to(DEVICE)
    assert_close(theirs(tokens[:, :-1]).logits, logits)
    assert torch.equal(theirs.generate(tokens[:, :9], max_new_tokens=8), tokens)


@pytest.mark.xdist_group("examples")
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_may_skip_different_experts(small, sharded, strategy):
    one = train(*small, f"plugins=[{sharded}/sparse.py]", "model.mlps=[sparse]")
    assert metric(sharded / strategy) == pytest.approx(metric(one), abs=2e-3)


@gpu
@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize("precision", ["fp32", "fp8"])
def test_example_trains_and_decodes_in_cuda_graphs(name, small, precision):
    arguments = (*arguments_of(name, small), "kernels=fused", f"precision={precision}")
    graphed = train(*arguments, "cuda_graphs=true")
    assert read_json(graphed / "summary.json")["cuda_graphs"]
    assert_same_metrics(graphed, train(*arguments), 1e-4)
    loaded = gatefuse.load(graphed, precision="bf16")
    loaded.generate("the", max_new_tokens=4)
    assert loaded.objective.decoder.graphs.idle


@pytest.mark.parametrize(
    "option",
    [
        "train.micro_batch_size=1",
        "activation_checkpointing=true",
        pytest.param("compile=true", marks=[gpu, full]),
    ],
)
def test_added_loss_is_the_same_however_a_step_is_run(small, option):
    arguments = (*arguments_of("experts", small), "optimizer=adamw", "model.mlps=[moe]")
    assert_same_metrics(train(*arguments, option), train(*arguments), 1e-4)


def test_added_loss_is_summed_over_layers_trained_on_and_no_part_of_the_validation_loss(small):
    arguments = (*arguments_of("experts", small), "model.mlps=[moe]", "train.steps=4")
    light = train(*arguments, "model.mlp_options.moe.balance=0")
    heavy = train(*arguments, "model.mlp_options.moe.balance=10")
    assert metric(heavy, "train/balance")[0] == pytest.approx(2 * 10, rel=0.2)
    assert 1 / 4 <= metric(heavy, "layers/busiest")[0] <= 1 / 2
    assert metric(heavy)[0] == metric(light)[0]
    assert metric(heavy, "train/grad_norm")[0] > metric(light, "train/grad_norm")[0]
    assert metric(heavy, "val/loss")[-1] < 6


def test_added_loss_joins_the_loss_of_transformers_in_training_alone(small):
    run_dir = train(*arguments_of("experts", small), "train.steps=1")
    ours = gatefuse.load(run_dir, "eager", "cpu").model
    theirs = AutoModelForCausalLM.from_pretrained(run_dir / "model")
    tokens = torch.tensor([[256, *b"the gate"]])
    targets = torch.cat([tokens[:, 1:], torch.tensor([[-100]])], dim=1)
    terms = ours.losses(tokens, targets)
    assert_close(theirs(tokens, labels=tokens).loss, terms.task)
    assert_close(ours.train().loss(tokens, targets), terms.task + terms.added["balance"])
    theirs.train().gradient_checkpointing_enable()
    half = theirs(tokens, labels=tokens, num_items_in_batch=16).loss
    assert_close(2 * half, ours.loss(tokens, targets))


def test_value_table_grows_with_a_chat_models_markers_and_needs_token_ids(small):
    arguments = arguments_of("value_table", small)
    base = shutil.copytree(train(*arguments, "train.steps=1") / "model", "base")
    chats = [{"prompt": f"{number}?", "completion": "yes"} for number in range(40)]
    Path("chats.json").write_text(json.dumps(chats))
    tuning = ("recipe=finetune", "finetune.task=chat", "data.train=chats.json", "train.steps=1")
    tuned = gatefuse.load(train(*arguments, *tuning, f"checkpoint={base}"), "eager").model
    assert len(tuned.blocks[0].mixer.table.weight) == len(tuned.embedding.weight) > 257
    with pytest.raises(ValueError, match="give input_ids"):
        AutoModelForCausalLM.from_pretrained(base)(inputs_embeds=torch.ones(1, 2, 32))
