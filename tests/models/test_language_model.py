import dataclasses
import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from comparison import DEVICE, assert_close, randn
from gatefuse.kernels import OP_NAMES, select
from gatefuse.models import LanguageModel, ModelConfig, PooledHeads, generation
from gatefuse.models.flops import flops_per_token
from gatefuse.models.states import tensors_of

MEANS = {"pooled_kind": "means", "embedding_norm": False, "zero_init": False}
CONFIG = ModelConfig(
    16,
    2,
    24,
    pooled_every=2,
    pooled_chunk=4,
    pooled_window=3,
    pooled_recency=0.5,
    pooled_head_dim=8,
    **MEANS,
)
TRANSFORMER = dataclasses.replace(
    CONFIG,
    mixers=["window", "attention"],
    attention_window=6,
    pooled_every=0,
    embedding_norm=True,
    token_shift=True,
)
GATED = dataclasses.replace(
    CONFIG,
    mixers=["recurrence", "recurrence", "window"],
    layers=3,
    pooled_every=1,
    pooled_kind="index",
    pooled_recency=0,
    pooled_local=5,
    pooled_top=2,
    attention_window=3,
)
LLAMA = dataclasses.replace(
    TRANSFORMER,
    mixers=["llama_window", "llama"],
    query_heads=6,
    kv_heads=2,
    qkv_bias=True,
    qk_norm=True,
    tied_head=False,
    token_shift=False,
)
VOCAB = 19


def build(backend="eager", config=CONFIG, **overrides):
    """With weights large enough that every layer moves the output."""
    torch.manual_seed(0)
    model = LanguageModel(config, VOCAB, ops=select(backend, **overrides))
    for weight in model.parameters():
        if weight.ndim == 2:
            torch.nn.init.normal_(weight, std=0.3)
    return model.to(DEVICE)


def text(batch, length):
    return torch.randint(VOCAB, (batch, length)).to(DEVICE)


def marks(length, *starts):
    return torch.isin(torch.arange(length), torch.tensor(starts))[None].to(DEVICE)


def gradients(model):
    torch.manual_seed(1)
    resets = torch.cat([marks(40, 0, 9, 10, 31), marks(40, 22)])
    loss = model.loss(text(2, 40), text(2, 40), resets)
    names, weights = zip(*model.named_parameters(), strict=True)
    return dict(zip(["loss", *names], [loss, *torch.autograd.grad(loss, weights)], strict=True))


@pytest.fixture(params=["fused", "eager", "transformer", "gated", "llama"])
def model(request, monkeypatch):
    # So that short sequences have several blocks.
    monkeypatch.setattr("gatefuse.models.mixers.pooled_means.QUERY_BLOCK", 8)
    monkeypatch.setattr("gatefuse.models.mixers.heads.QUERY_BLOCK", 8)
    config = {"transformer": TRANSFORMER, "gated": GATED, "llama": LLAMA}.get(request.param)
    return build(config=config) if config else build(request.param)


def test_no_output_depends_on_a_later_token(model):
    tokens = text(1, 30).repeat(6, 1)
    cuts = [1, 7, 8, 15, 29]
    for row, cut in enumerate(cuts, start=1):
        tokens[row, cut:] = (tokens[row, cut:] + 1) % VOCAB
    hidden, _ = model(tokens, marks(30, 0, 13).expand(6, -1))
    for row, cut in enumerate(cuts, start=1):
        assert_close(hidden[row, :cut], hidden[0, :cut], 1e-6)
        assert not torch.allclose(hidden[row, cut], hidden[0, cut], atol=1e-2)


def test_packed_document_gives_what_it_gives_alone(model):
    bounds = [0, 6, 7, 38, 49]
    tokens = text(1, 49)
    packed, _ = model(tokens, marks(49, *bounds))
    for start, end in itertools.pairwise(bounds):
        assert_close(packed[:, start:end], model(tokens[:, start:end])[0])


def assert_pieces_give_the_whole(model, tokens, resets, cuts):
    whole, _ = model(tokens, resets)
    state, sizes = model.initial_state(len(tokens)), set()
    for start, end in itertools.pairwise([0, *cuts, tokens.shape[1]]):
        hidden, state = model(tokens[:, start:end], resets[:, start:end], state)
        assert_close(hidden, whole[:, start:end])
        sizes.add(sum(x.numel() for x in tensors_of(state)))
    assert len(sizes) == 1 or {"attention", "llama"} & set(model.config.mixers)


def test_pieces_with_carried_state_give_what_the_whole_gives(model):
    resets = torch.cat([marks(45, 0, 6, 24), marks(45, 0)])
    assert_pieces_give_the_whole(model, text(2, 45), resets, [1, 2, 7, 24, 27])


def test_no_tokens_give_an_empty_result_and_leave_the_state(model):
    _, state = model(text(2, 5), None, model.initial_state(2))
    hidden, after = model(text(2, 0), None, state)
    assert hidden.shape == (2, 0, 16)
    torch.testing.assert_close(tensors_of(after), tensors_of(state), rtol=0, atol=0)


@given(st.sets(st.integers(1, 59), max_size=12), st.sets(st.integers(0, 59), max_size=4))
def test_any_pieces_give_what_the_whole_gives(cuts, starts):
    for model in (build(), build(config=TRANSFORMER), build(config=GATED)):
        assert_pieces_give_the_whole(model, text(1, 60), marks(60, 0, *starts), sorted(cuts))


def test_pooled_heads_match_a_loop_over_tokens(monkeypatch):
    monkeypatch.setattr("gatefuse.models.mixers.pooled_means.QUERY_BLOCK", 8)
    heads = PooledHeads(6, head_dim=3, chunk=4, window=2, recency=2.0).to(DEVICE)
    x = randn(1, 41, 6, scale=50)
    wanted = []
    for start, end in itertools.pairwise([0, 7, 30, 41]):
        for t in range(start, end):
            firsts = range(start, t - (t - start) % 4, 4)[-2:]
            means = torch.stack(
                [0 * x[0, t], *[x[0, first : first + 4].mean(0) for first in firsts]]
            )
            keys, values = heads.key_value(means).view(-1, 2, 2, 3).unbind(1)
            scores = (keys * heads.query(x[0, t]).view(2, 3)).sum(-1, keepdim=True) / math.sqrt(3)
            for age in range(len(firsts)):
                scores[-1 - age] -= age * scores.new_tensor([[2], [2 / 16]])
            wanted.append(heads.out((scores.softmax(0) * values).sum(0).flatten()))
    assert_close(heads(x, marks(41, 7, 30))[0][0], torch.stack(wanted))


@pytest.mark.parametrize(
    "switched", [None, *(pytest.param(op, marks=pytest.mark.full) for op in OP_NAMES)]
)
def test_fused_gradients_equal_eager_with_any_op_switched(switched):
    got = gradients(build("fused", **({switched: "eager"} if switched else {})))
    for name, wanted in gradients(build()).items():
        assert_close(got[name], wanted, 2e-5)


@pytest.mark.parametrize("backend", ["fused", "eager"])
def test_activation_checkpointing_saves_less_and_gives_the_same_bits(backend):
    def run(checkpointing):
        model, saved = build(backend, dataclasses.replace(CONFIG, dropout=0.2)), []
        model.activation_checkpointing = checkpointing
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            return gradients(model), sum(x.numel() for x in saved)

    (got, fewer), (wanted, more) = run(True), run(False)
    assert fewer < more / 2
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("precision", "in_fp32", "stream"),
    [
        (torch.bfloat16, False, torch.bfloat16),
        (torch.bfloat16, True, torch.float32),
        (torch.float16, False, torch.float32),
    ],
)
def test_residual_stream_is_narrow_only_under_bf16(precision, in_fp32, stream):
    model, seen = build(config=dataclasses.replace(CONFIG, residual_in_fp32=in_fp32)), []
    model.norm.register_forward_hook(lambda module, inputs, outputs: seen.append(outputs[1].dtype))
    with torch.autocast(DEVICE, precision):
        model(text(1, 8))
    assert seen == [stream]


@pytest.mark.gpu
def test_compiling_ahead_compiles_every_kernel_and_loads_none(monkeypatch):
    from triton.knobs import runtime

    unusual = dataclasses.replace(CONFIG, width=5 * CONFIG.pooled_head_dim)  # in no other test
    model, compiled, loaded = build("fused", unusual), [], []
    monkeypatch.setattr(runtime, "jit_post_compile_hook", lambda **facts: compiled.append(facts))
    monkeypatch.setattr(runtime, "kernel_load_start_hook", lambda *facts: loaded.append(facts))
    model.ops.compile_ahead(lambda: gradients(model))
    ahead = len(compiled)
    assert not loaded
    got = gradients(model)
    assert 0 < ahead == len(compiled)
    assert loaded
    for name, wanted in gradients(build(config=model.config)).items():
        assert_close(got[name], wanted, 2e-5)


def test_a_step_uses_an_op_of_every_switch():
    ops, used = select(), set()

    def spy(name):
        return lambda *args, **kwargs: (used.add(name), getattr(ops, name)(*args, **kwargs))[1]

    names = {field.name for field in dataclasses.fields(ops)} - {"backends"}
    spied = dataclasses.replace(ops, **{name: spy(name) for name in names})
    for config in (dataclasses.replace(CONFIG, pointer_reach=0), GATED):
        gradients(LanguageModel(config, VOCAB, ops=spied).to(DEVICE))
    composites = {"packed_scan", "swiglu_mlp", "qk_norm", "mixture_loss", "pointer_norm"}
    assert used == {
        "embed",
        *composites,
        "softmax",
        "pooled_attention",
        "pointer_logsumexp",
        "linear_cross_entropy",
        "segment_mean",
        "add_rms_norm",
    }


@pytest.mark.parametrize("backend", ["fused", "eager"])
def test_whole_model_compiles_into_one_graph(backend):
    torch.compiler.reset()
    model = build(backend)
    wanted = gradients(model)
    model.loss = torch.compile(model.loss, fullgraph=True, backend="aot_eager")
    for name, got in gradients(model).items():
        assert_close(got, wanted[name])


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["fused", "eager"])
def test_compiled_layers_keep_their_keys_and_gradients(backend):
    torch.compiler.reset()
    model = build(backend)
    wanted = gradients(model)
    model.compile_layers()
    assert model.state_dict().keys() == build().state_dict().keys()
    for name, got in gradients(model).items():
        assert_close(got, wanted[name], 1e-4)


@pytest.mark.gpu
def test_fused_step_never_waits_for_the_gpu():
    model, tokens = build("fused"), text(4, 1024)
    step = torch.autocast("cuda", torch.bfloat16)(lambda: model.loss(tokens, tokens, tokens == 0))
    step().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = step()
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


def test_weights_start_as_designed():
    block = LanguageModel(ModelConfig(128, 8, 256, pooled_every=1, **MEANS), VOCAB).blocks[0]
    for layer in (block.recurrence.project, block.pooled.query, block.mlp.up):
        assert layer.weight.std().item() == pytest.approx(0.02, rel=0.05)
    for layer in (block.recurrence.out, block.pooled.out, block.mlp.down):
        assert layer.weight.std().item() == pytest.approx(0.02 / 4, rel=0.05)
    time_constants = 1 / block.recurrence.gate_bias.sigmoid()
    assert_close(time_constants, 1.3 * (32 / 1.3) ** torch.linspace(0, 1, 128))


def test_zero_init_starts_every_block_as_the_identity():
    config = ModelConfig(128, 2, 256, 0, mixers=["recurrence", "window"], zero_init=True)
    for block in LanguageModel(config, VOCAB).blocks:
        for layer in (block.layers()[0].project, block.mlp.up):
            assert layer.weight.std().item() == pytest.approx(128**-0.5, rel=0.05)
        assert not block.layers()[0].out.weight.any()
        assert not block.mlp.down.weight.any()


@pytest.mark.parametrize(("width", "own_logit"), [(384, 7.68), (768, 15.36), (2048, 16)])
def test_first_loss_stays_far_from_overflow_without_the_signed_norm(width, own_logit):
    model = LanguageModel(ModelConfig(width, 1, 8, 0, signed_norm=False), VOCAB)
    logits = model(torch.arange(VOCAB)[None])[0][0] @ model.embedding.weight.T
    assert logits.diagonal().mean().item() == pytest.approx(own_logit, rel=0.02)


@pytest.mark.parametrize("embedding_norm", [True, False])
@pytest.mark.parametrize("width", [32, 768, pytest.param(4096, marks=pytest.mark.full)])
def test_first_loss_is_about_that_of_guessing_at_any_width(width, embedding_norm):
    config = ModelConfig(width, 1, 8, 0, embedding_norm=embedding_norm)
    model, (tokens, targets) = LanguageModel(config, 257), torch.randint(257, (2, 4, 64))
    with torch.no_grad():
        assert model.loss(tokens, targets) == pytest.approx(model.loss_of_guessing(), abs=0.25)


def test_flops_count_the_keys_that_attention_sees():
    recurrent = dataclasses.replace(TRANSFORMER, mixers=["recurrence"])
    more = flops_per_token(build(config=TRANSFORMER), 10) - flops_per_token(
        build(config=recurrent), 10
    )
    keys = sum(min(t, 6) + t for t in range(1, 11)) / 10
    assert more == pytest.approx(12 * 16 * keys)


def test_fused_gradients_of_indexed_heads_equal_eager():
    config = dataclasses.replace(GATED, layers=1)
    got = gradients(build("fused", config))
    for name, wanted in gradients(build(config=config)).items():
        assert_close(got[name], wanted, 2e-5)


@pytest.mark.parametrize(
    ("layers", "every", "blocks"), [(6, 3, [3, 5]), (12, 4, [4, 8, 11]), (3, 3, [3])]
)
def test_last_indexed_heads_leave_the_last_block_unless_they_are_the_only_ones(
    layers, every, blocks
):
    assert dataclasses.replace(GATED, layers=layers, pooled_every=every).pooled_blocks() == blocks


@pytest.mark.parametrize("config", [TRANSFORMER, GATED], ids=["transformer", "gated"])
def test_decoding_equals_rereading_while_the_cache_grows_and_after_it_is_full(config, monkeypatch):
    monkeypatch.setattr(generation, "GRAPH_STEPS", 7)
    model, prompts = build(config=config), [text(1, n)[0].cpu().numpy() for n in (1, 6)]
    decoder = generation.Decoder(model, VOCAB - 1, torch.float32)
    steps = decoder.continuations(prompts, generation.Sampling(0, None, None), seed=0)
    new = torch.tensor(list(itertools.islice(steps, 30))).T
    for prompt, got in zip(prompts, new, strict=True):
        row = torch.tensor([[VOCAB - 1, *prompt, *got[:-1]]], device=DEVICE)
        logits, _ = model.next_logits(row, row == VOCAB - 1)
        assert logits[0, len(prompt) :].argmax(1).tolist() == got.tolist()
