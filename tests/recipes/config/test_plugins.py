"""A user's mixers and kernels, through every recipe."""

import hashlib
import shutil
import sys
from pathlib import Path

import pytest
import torch

import gatefuse
from comparison import DEVICE
from gatefuse.kernels import OP_NAMES
from gatefuse.models import SwiGLUMLP
from running import (
    ROOT,
    command,
    metric,
    read_config,
    read_json,
    refusal,
    train,
    weights,
)

SHIFT = (f"plugins=[{ROOT}/examples/shift.py]", "model.mixers=[shift,recurrence]")
HEADER = """
import torch
from gatefuse.kernels import eager, register_backend
from gatefuse.models import register_mixer, register_mlp

def mixer(forward):
    class Mine(torch.nn.Module):
        def __init__(self, config, *, ops):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.zeros(config.width))
        def forward(self, x, resets=None, state=None):
            return forward(x) * self.gain, state
    register_mixer("mine")(Mine)
"""
MINE = "model.mixers=[mine]"


def plugin(source):
    Path("mine.py").write_text(HEADER + source + "\n")
    return "plugins=[mine.py]"


def test_example_mixer_trains_resumes_and_generates_but_its_folder_holds_no_code(small):
    run_dir = train(*small, *SHIFT, "model.mixer_options.shift.share=0.25", "run_dir=run")
    assert weights(run_dir)["blocks.0.mixer.share"].mean().item() == pytest.approx(0.25, abs=0.01)
    assert gatefuse.run("run_dir=run", SHIFT[0], "train.steps=7")["steps"] == 7
    assert read_config(run_dir)["model"]["mixer_options"] == {"shift": {"share": 0.25}}
    assert gatefuse.run("recipe=generate", "checkpoint=run", SHIFT[0])["rows"][0]["text"]
    for arguments in (
        ["run_dir=run"],
        ["config=run/config.yaml"],
        ["recipe=generate", "checkpoint=run"],
    ):
        assert "'shift' is none of" in (message := refusal(*arguments))
        assert "plugins=[" in message
    with pytest.raises(gatefuse.UserError, match="'shift'"):
        gatefuse.load("run")


def test_mixer_with_no_state_generates_by_reading_again_and_a_broken_property_warns(small, capsys):
    run_dir = train(*small, plugin("mixer(lambda x: x.cumsum(1))"), MINE, "optimizer.lr=0.03")
    assert "warning: mixer 'mine' gives a packed document other" in capsys.readouterr().out
    loaded, tokens = gatefuse.load(run_dir, "eager"), [256, *b"the "]
    for _ in range(6):
        logits, _ = loaded.model.next_logits(torch.tensor([tokens], device=DEVICE))
        tokens.append(int(logits[0, -1].argmax()))
    assert loaded.generate("the ", temperature=0, max_new_tokens=6) == bytes(tokens[5:]).decode()


@pytest.mark.parametrize(
    ("switch", "op"),
    [
        *[("scan", "gated_scan"), ("scan", "linear_scan"), ("swiglu", "swiglu")],
        *[("loss", "linear_cross_entropy"), ("loss", "cross_entropy"), ("softmax", "softmax")],
        *[("pool", "segment_mean"), ("norm", "add_rms_norm"), ("softmax", "pooled_attention")],
        ("pointer", "pointer_logsumexp"),
    ],
)
def test_replaced_op_really_runs_in_place_of_the_fused_one(small, switch, op):
    small = (*small, "train.steps=2", "train.batch_size=1", "train.validation_tokens=40")
    small += ("architecture=means",) * (op in ("softmax", "segment_mean"))
    source = f"""
calls = []
def own(*args, **options):
    calls.append(torch.is_grad_enabled())
    return eager.{op}(*args, **options)
register_backend("mine", {op}=own)
"""
    others = [f"kernels.{each}=eager" for each in OP_NAMES]
    run_dir = train(*small, plugin(source), "kernels=fused", *others, f"kernels.{switch}=mine")
    assert sum(sys.modules["gatefuse_plugin_mine"].calls) > 2
    assert metric(run_dir) == pytest.approx(metric(train(*small)), abs=1e-5)


FAULTS = {
    "import absent": ((), r"plugin mine.py failed at .*mine.py, line 14: ModuleNotFoundError"),
    "def (": ((), "plugin mine.py failed.*SyntaxError.*line 14"),
    "register_backend('fused', swiglu=abs)": ((), "mine.py.*'fused' is taken: choose another"),
    "mixer(abs), mixer(abs)": ((), "mine.py.*'mine' is taken"),
    "register_backend('mine', gelu=abs)": ((), "'gelu' is none of add_rms_norm"),
    "mixer(lambda x: x.flip(1))": ((MINE,), "mixer 'mine' sees a later token"),
    "mixer(lambda x: x[:1])": ((MINE,), "mixer 'mine' must return .* the shape of x"),
    "mixer(lambda x: x.nothing)": ((MINE,), "mixer 'mine' failed at .*line 14: AttributeError"),
    "mixer(abs)": ((MINE, "model.mixer_options.mine.size=2"), "mixer 'mine' failed.*'size'"),
    "register_mlp('swiglu')(abs)": ((), "the MLP name 'swiglu' is taken"),
    "register_mlp('mine')(lambda config, ops: torch.nn.Flatten())": (
        ("model.mlps=[mine]",),
        "MLP 'mine' must return y, where y has the shape of x",
    ),
    "1": (("model.mlps=[mine]",), "model.mlps: 'mine' is none of swiglu"),
    "2": (("optimizer.name=mine",), "optimizer.name: 'mine' is none of adamw, muon, tuned"),
    "3": (("model.mlp_options.swiglu.size=2",), "only a plugin's layer takes options"),
    "register_backend('mine', swiglu=abs)": (
        ("kernels.swiglu=mine",),
        r"'mine': swiglu returned \[",
    ),
    "register_backend('mine', softmax=abs)": (
        ("kernels.scan=mine",),
        "kernels.scan must be one of",
    ),
    "register_backend('mine', mean_pool=abs)": (("kernels.pool=mine",), "never calls mean_pool"),
}


@pytest.mark.parametrize("source", FAULTS)
def test_fault_is_named_before_a_folder_is_made(small, source):
    arguments, message = FAULTS[source]
    with pytest.raises(gatefuse.UserError, match=message):
        train(*small, plugin(source), *arguments)
    assert not Path("runs").exists()


OPTIMIZERS = """
from gatefuse import register_optimizer

@register_optimizer("own")
class Counting(torch.optim.AdamW):
    calls = 0
    def step(self):
        self.calls += 1
        self.state["own"]["step"] = torch.tensor(float(self.calls))
        super().step()
        assert self.calls == self.state[self.param_groups[0]["params"][0]]["step"]
    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}
    def load_state_dict(self, stored):
        assert stored["state"]["own"]["step"] == stored["calls"]
        self.calls = stored["calls"]
        super().load_state_dict(stored)

register_optimizer("forgetful")(lambda parameters, lr: torch.optim.SGD(parameters[1:], lr))
"""


@pytest.mark.parametrize("graphs", ["false", pytest.param("true", marks=pytest.mark.gpu)])
def test_registered_optimizer_follows_the_schedule_and_the_clipping_and_resumes(small, graphs):
    options = ("optimizer.options.weight_decay=0.1", "optimizer.options.betas=[0.9,0.95]")
    shared = (*small, "optimizer.clip=0.01", "optimizer.lr=0.01", f"cuda_graphs={graphs}")
    own = train(*shared, plugin(OPTIMIZERS), "optimizer.name=own", *options, "run_dir=run")
    losses = metric(own)
    assert losses == pytest.approx(metric(train(*shared)), abs=1e-5)
    max((own / "checkpoints").iterdir()).unlink()
    assert metric(train("run_dir=run", "plugins=[mine.py]")) == losses
    message = refusal(*small, "plugins=[mine.py]", "optimizer.name=forgetful")
    assert "'forgetful' steps blocks.0.recurrence.project.weight 0 times" in message


def test_run_stores_the_hash_of_each_plugin_and_refuses_to_go_on_after_an_edit(small):
    sweep = ("-m", *small, MINE, "seed=0,1", "run_dir=sweep")
    assert command(*sweep, plugin("mixer(abs)")) == 0
    digest = hashlib.sha256(Path("mine.py").read_bytes()).hexdigest()
    assert read_json(Path("sweep/0_seed=0/summary.json"))["plugins"] == {"mine.py": digest[:12]}
    assert command(*sweep, "plugins=[mine.py]") == 0
    message = command(*sweep, plugin("mixer(torch.sin)"))
    assert "mine.py has been edited" in message and "another run_dir" in message


PATCH = """
from gatefuse.models import SwiGLUMLP
forward = SwiGLUMLP.forward
SwiGLUMLP.forward = lambda self, x: 9 * forward(self, x)
"""


def test_patch_holds_for_its_own_job_and_its_model_asks_for_it(small):
    plain = metric(train(*small))
    forward = SwiGLUMLP.forward
    patched = metric(train(*small, plugin(PATCH), "run_dir=run"))
    assert SwiGLUMLP.forward is forward
    assert patched != plain
    assert metric(train(*small, plugin(PATCH))) == patched
    assert metric(train(*small)) == plain
    assert "mine.py has been edited, added or left out" in refusal("run_dir=run", "train.steps=7")

    evaluation = (*small, "recipe=evaluate", "evaluate.max_tokens=150")
    for stored in ("run", max(Path("run/checkpoints").iterdir())):
        assert "give plugins=[mine.py]" in refusal(*evaluation, f"checkpoint={stored}")
    with pytest.raises(gatefuse.UserError, match=r"mine\.py"):
        gatefuse.load("run")
    got = gatefuse.run(*evaluation, "checkpoint=run", plugin(PATCH))["val_loss"]
    assert got == pytest.approx(metric(Path("run"), "val/loss")[-1])
    assert "mine.py" in refusal("recipe=export", "checkpoint=run", "run_dir=out", plugin(PATCH))


def test_patch_is_asked_for_even_if_a_library_has_a_file_of_its_name(small):
    Path("layers.py").write_text(PATCH)
    train(*small, "plugins=[layers.py]", "run_dir=run")
    assert "give plugins=[layers.py]" in refusal(*small, "recipe=evaluate", "checkpoint=run")


def test_module_beside_a_plugin_is_a_part_of_it(small):
    Path("entry.py").write_text("import beside_it")
    Path("beside_it.py").write_text(HEADER + "mixer(abs)")
    for run_dir in ("first", "second"):
        train(*small, "plugins=[entry.py]", MINE, f"run_dir={run_dir}")
        assert read_json(Path(run_dir, "model/config.json"))["patches"] == []
    Path("beside_it.py").write_text(HEADER + "mixer(torch.sin)")
    assert "entry.py has been edited" in refusal("plugins=[entry.py]", "run_dir=first")


LAYERS = """
@register_mixer("peeks_later_on")
class Peeking(torch.nn.Module):
    def __init__(self, config, *, ops):
        super().__init__()
    def forward(self, x, resets, state, context):
        return x.roll(-context.block, 1), None

@register_mlp("drifts")
class Drifting(torch.nn.Sequential):
    def __init__(self, config, *, ops):
        super().__init__(torch.nn.Linear(32, 32, bias=False), torch.nn.ReLU(inplace=True))
        self.register_buffer("bias", torch.zeros(()))
    def forward(self, x):
        y = super().forward(x) + self.bias
        self.bias += 0.01 * self.training
        return y

@register_mixer("positions")
class Positions(torch.nn.Module):
    def __init__(self, config, *, ops):
        super().__init__()
        self.table = torch.nn.Embedding(100, 32)
    def initial_state(self, batch):
        return torch.zeros((), dtype=torch.int64, device=self.table.weight.device)
    def forward(self, x, resets, state):
        start = 0 if state is None else int(state)
        return self.table.weight[start:][: x.shape[1]] + x, torch.tensor(start + x.shape[1])
"""


def test_layer_that_sees_a_later_token_only_in_a_later_block_is_refused(small):
    assert "sees a later token" in refusal(*small, plugin(LAYERS), "model.mixers=[peeks_later_on]")


def test_layers_with_a_running_buffer_an_op_in_place_or_a_longest_text_work(small):
    layers = ("model.mlps=[drifts]", "model.mixers=[positions]", "precision=fp8")
    loaded = gatefuse.load(train(*small, plugin(LAYERS), *layers))
    assert loaded.embed(["the gate"]).isfinite().all()
    assert loaded.model.has_state


def test_model_that_was_trained_with_a_plugins_kernel_runs_without_it(small):
    train(*small, plugin("register_backend('mine', swiglu=eager.swiglu)"), "run_dir=run")
    assert gatefuse.run("recipe=generate", "checkpoint=run", "prompt=a")["rows"]
    assert gatefuse.run("run_dir=run", "train.steps=7")["steps"] == 7


def test_plugin_may_be_a_module_and_a_missing_one_is_named(small):
    assert "there is no file absent.py" in refusal(*small, "plugins=[absent.py]")
    assert "No module named 'absent'" in refusal(*small, "plugins=absent")
    source = (ROOT / "examples/shift.py").read_text().replace('"shift"', '"from_a_module"')
    Path("own_module.py").write_text(source)
    assert gatefuse.run(*small, "plugins=own_module", "model.mixers=[from_a_module]")["steps"] == 6


def test_verdict_judges_a_plugin_and_finds_a_gradient_two_percent_too_large(
    small, arms_in_this_process
):
    source = "register_backend('mine', swiglu=lambda x: eager.swiglu(x + {} * (x - x.detach())))"
    ablation = (*small, "recipe=ablate", "ablate.arms=[eager,eager+mine_swiglu]", "run_dir=run")
    shutil.copy(ROOT / "examples/shift.py", ".")
    keys = ("plugins=[mine.py,shift.py]", "model.mixers=[shift,window]", "model.zero_init=true")
    plugin(source.format(0))
    assert gatefuse.run(*ablation, *keys)["parity"]["passed"] is True
    plugin(source.format(0.02))  # an edit, so the stored arms no longer count
    parity = gatefuse.run(*ablation, *keys)["parity"]
    assert parity["passed"] is False
    assert "at fault is swiglu (mine); eager+mine_swiglu, first step: worst" in parity["reason"]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["mixer", "backend"])
def test_plugin_that_waits_for_the_gpu_runs_without_cuda_graphs_as_the_message_says(small, kind):
    source = """
mixer(lambda x: x + 0 * x.sum().item())
register_backend("mine", swiglu=lambda x: eager.swiglu(x) + 0 * x.sum().item())
"""
    arguments = (*small, plugin(source), MINE if kind == "mixer" else "kernels.swiglu=mine")
    message = refusal(*arguments, "cuda_graphs=true")
    assert message.startswith(f"{kind} 'mine'")
    assert message.endswith("cuda_graphs=false")
    assert gatefuse.run(*arguments, "cuda_graphs=false")["steps"] == 6


@pytest.mark.gpu
def test_layer_that_says_it_waits_turns_cuda_graphs_off(small):
    source = """
mixer(lambda x: x + 0 * x.sum().item())
from gatefuse.models.registry import MIXERS
MIXERS["mine"].cuda_graphs = False
"""
    assert gatefuse.run(*small, plugin(source), MINE, "cuda_graphs=true")["cuda_graphs"] is False


@pytest.mark.gpu
def test_example_mixer_gives_the_same_losses_fused_and_in_a_cuda_graph(small):
    got = metric(train(*small, *SHIFT, "kernels=fused", "cuda_graphs=true"))
    assert got == pytest.approx(metric(train(*small, *SHIFT)), abs=1e-4)
