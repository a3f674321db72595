"""The copy pointer's mixture is a distribution, and the same one through every door."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from comparison import DEVICE, assert_close
from forcing import Forcing
from gatefuse.kernels import select
from gatefuse.models import Classifier, LanguageModel, ModelConfig, generation, pointer
from gatefuse.models.flops import flops_per_token
from gatefuse.models.fp8_scales import Fp8Scales
from gatefuse.models.roles import roles_of
from gatefuse.models.states import tensors_of

VOCAB, WIDTH, REACH = 11, 16, 7
END = VOCAB - 1


@pytest.fixture(autouse=True)
def short_blocks(monkeypatch):
    monkeypatch.setattr(pointer, "QUERY_BLOCK", 5)


def build(backend="eager", reach=REACH):
    """Both sides of its mixture matter."""
    torch.manual_seed(0)
    config = ModelConfig(WIDTH, 1, 16, 0, pointer_reach=reach)
    model = LanguageModel(config, VOCAB, ops=select(backend))
    for weight in model.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    if reach:
        model.pointer.gate_bias.data.fill_(0.5)
    return model.to(DEVICE)


def text(length=30):
    """Two sequences of tokens, their resets and their targets. The second starts mid-document."""
    tokens = torch.randint(END, (2, length + 1), generator=torch.Generator().manual_seed(1))
    tokens[0, [0, 4, 5, 19]] = tokens[1, 16] = END
    tokens = tokens.to(DEVICE)
    return tokens[:, :-1], tokens[:, :-1] == END, tokens[:, 1:].clone()


def nats(log_probs, targets):
    return F.nll_loss(log_probs.mT, targets, reduction="none")


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()))


def turned(x, pairs):
    periods = 128 * 2 ** torch.arange(WIDTH // 2, device=DEVICE).double()
    periods[pairs:] = math.inf
    turns = torch.arange(x.shape[1], device=DEVICE)[:, None] / periods
    numbers = torch.view_as_complex(x.unflatten(2, (-1, 2))) * torch.exp(2j * math.pi * turns)
    return torch.view_as_real(numbers).flatten(2)


@pytest.mark.parametrize("reach", [1, REACH, 10**9])
def test_distribution_sums_to_1_and_matches_a_loop_over_tokens(reach):
    model = build(reach=reach).double()
    tokens, resets, _ = text()
    hidden, own = model(tokens, resets)[0], model.pointer
    q, before, itself, gate = (hidden @ own.project.weight.T)[..., : 3 * WIDTH + 1].split(WIDTH, 2)
    q, k = (F.rms_norm(x, [WIDTH], eps=1e-6) for x in (q, before[:, :-1] + itself[:, 1:]))
    q, k = (turned(x, WIDTH // 4) for x in (q, k))
    wanted = (gate + own.gate_bias).exp() * (hidden @ model.embedding.weight.T).softmax(2)
    for b, t in itertools.product(range(2), range(30)):
        for j in range(max(t - reach, 0), t):
            if not resets[b, j + 1 : t + 1].any():
                score = own.log_scale[0].exp() * q[b, t] @ k[b, j] / math.sqrt(WIDTH)
                wanted[b, t, tokens[b, j + 1]] += score.exp()
    got = model.next_logits(tokens, resets)[0].exp()
    assert_close(got.sum(2), torch.ones_like(got[..., 0]), 1e-12)
    assert_close(got, wanted / wanted.sum(2, keepdim=True), 1e-12)


def test_no_later_token_moves_the_distribution():
    model, (tokens, resets, _) = build(), text()
    wanted, _ = model.next_logits(tokens, resets)
    for cut in (1, 8, 15, 29):
        changed = torch.cat([tokens[:, :cut], (tokens[:, cut:] + 1) % VOCAB], dim=1)
        got, _ = model.next_logits(changed, changed == END)
        assert_close(got[:, :cut], wanted[:, :cut], 1e-6)
        assert not torch.allclose(got[:, cut], wanted[:, cut], atol=1e-2)


def test_it_copies_exactly_the_tokens_within_its_reach_and_its_document():
    model = build(reach=3)
    model.pointer.gate_bias.data.fill_(-200)
    tokens = torch.arange(VOCAB, device=DEVICE)[None]
    logits, _ = model.next_logits(tokens, tokens == 6)
    copied = [(own > -100).nonzero()[:, 0].tolist() for own in logits[0]]
    anything = list(range(VOCAB))  # a document's first token has only the softmax
    assert copied[:6] == [anything, [1], [1, 2], [1, 2, 3], [2, 3, 4], [3, 4, 5]]
    assert copied[6:] == [anything, [7], [7, 8], [7, 8, 9], [8, 9, 10]]


@pytest.mark.parametrize("cuts", [[1, 2, 5, 19, 20], [16, 17], range(1, 30)], ids=str)
def test_pieces_give_what_the_whole_gives_from_a_state_of_one_size(cuts):
    model, (tokens, resets, _) = build(), text()
    whole, _ = model.next_logits(tokens, resets)
    state, sizes = model.initial_state(2), set()
    for start, stop in itertools.pairwise([0, *cuts, 30]):
        piece = tokens[:, start:stop], resets[:, start:stop], state
        assert_close(model.next_logits(*piece)[0], whole[:, start:stop])
        _, state = model(*piece)
        sizes.add(sum(x.numel() for x in tensors_of(state)))
    assert len(sizes) == 1


@pytest.mark.parametrize("backend", ["eager", "fused"])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_loss_and_its_gradients_are_those_of_the_distribution(backend, reduction):
    model, reference = build(backend), build()
    tokens, resets, targets = text()
    targets[0, 3:9] = targets[1, 0] = -100
    got = model.loss(tokens, targets, resets, reduction)
    wanted = F.nll_loss(reference.next_logits(tokens, resets)[0].mT, targets, reduction=reduction)
    assert_close(got, wanted)
    pairs = zip(gradients(model, got.sum()), gradients(reference, wanted.sum()), strict=True)
    for ours, theirs in pairs:
        assert_close(ours, theirs, 5e-5)


@pytest.mark.parametrize("backend", ["eager", "fused"])
def test_ignored_targets_give_no_loss_and_no_gradient(backend):
    model, (tokens, resets, targets) = build(backend), text()
    for reduction in ("none", "mean"):
        loss = model.loss(tokens, torch.full_like(targets, -100), resets, reduction)
        assert not loss.any()
        assert not any(each.any() for each in gradients(model, loss.sum()))


@pytest.mark.parametrize("backend", ["eager", "fused"])
@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp8"])
def test_narrow_precisions_stay_near_the_loss_and_the_pointers_gradient(backend, precision):
    model, reference = build(backend), build()
    tokens, resets, targets = text(32)
    targets[0, 3:9] = -100

    def loss():
        with torch.autocast(DEVICE, torch.float16 if precision == "fp16" else torch.bfloat16):
            return model.loss(tokens, targets, resets, "sum")

    if precision == "fp8":
        scales = Fp8Scales(model, torch.device(DEVICE), only=["cross_entropy"])
        scales.calibrate(lambda: gradients(model, loss()))
    got, wanted = loss(), reference.loss(tokens, targets, resets, "sum")
    assert_close(got, wanted, 2e-2)
    ours, theirs = gradients(model.pointer, got), gradients(reference.pointer, wanted)
    assert_close(*(torch.cat([x.flatten() for x in each]) for each in (ours, theirs)), 0.1)


def test_sampled_classes_change_the_softmax_and_leave_the_copies():
    model, (tokens, resets, targets) = build(), text()
    classes = torch.tensor([1, 4, 5, 8, END], device=DEVICE)
    targets[~torch.isin(targets, classes)] = -100
    prediction = model.predict(tokens, resets)
    logits = prediction.hidden @ model.embedding.weight.T
    is_left_out = ~torch.isin(torch.arange(VOCAB, device=DEVICE), classes)
    wanted = nats(prediction.mixed(logits.masked_fill(is_left_out, -1e9)), targets)
    assert_close(model.losses(tokens, targets, resets, "none", classes).task, wanted)
    assert_close(model.losses(tokens, targets, resets, "sum", classes).task, wanted.sum())


def test_decoder_scores_chunks_as_the_whole(monkeypatch):
    monkeypatch.setattr(generation, "PREFILL_TOKENS", 18)
    monkeypatch.setattr(generation, "LOGIT_TOKENS", 4)
    model, (tokens, resets, targets) = build(), text()
    logits = model.next_logits(tokens, resets)[0].detach()
    targets[0] = logits[0].argmax(1)
    targets[0, :22] = targets[1, :12] = targets[1, 20:] = -100
    wanted = nats(logits, targets).double().cpu()
    decoder, given = generation.Decoder(model, END, torch.float32), (tokens, targets)
    arrays = [each.cpu().numpy() for each in given]
    assert_close(torch.from_numpy(decoder.losses(*arrays)), wanted, 1e-5)
    totals, are_greedy = zip(*decoder.likelihoods(*arrays), strict=True)
    assert totals == pytest.approx((-wanted.sum(1)).tolist(), rel=1e-5)
    assert are_greedy == (True, False)


@pytest.mark.parametrize("prompt", [0, 2, 12])
@pytest.mark.parametrize("reach", [1, REACH, 10**9])
def test_steps_give_the_whole_while_the_ring_grows_and_goes_round(monkeypatch, prompt, reach):
    monkeypatch.setattr(generation, "GRAPH_STEPS", 4)
    model, (tokens, _, _) = build(reach=reach), text()
    tokens[:, 0] = END
    decoder = generation.Decoder(model, END, torch.float32)
    forcing, prompts = Forcing(tokens[:, 1 + prompt :], VOCAB), tokens[:, 1 : 1 + prompt]
    runs = [forcing.logits_from(decoder, list(prompts.cpu().numpy())) for _ in range(2)]
    assert torch.equal(*runs)
    assert_close(runs[0], model.next_logits(tokens, tokens == END)[0][:, prompt:-1])


def test_hidden_states_and_embeddings_do_not_run_it():
    model, (tokens, resets, _), calls = build(), text(), []
    model.pointer.register_forward_hook(lambda *_: calls.append(1))
    model(tokens, resets)
    generation.Decoder(model, END, torch.float32).document_means(list(tokens.cpu().numpy()))
    assert not calls
    model.next_logits(tokens, resets)
    assert calls


def test_it_starts_on_the_softmax_and_stays_with_adamw_and_out_of_fp8():
    model = LanguageModel(ModelConfig(256, 1, 16, 0), VOCAB)
    own = model.pointer
    assert own.project.weight[:256].std().item() == pytest.approx(256**-0.5, rel=0.05)
    assert own.project.weight[256:384].std().item() == pytest.approx(256**-0.5 / 2, rel=0.05)
    assert not own.project.weight[384:].any()
    assert (own.gate_bias.item(), own.log_scale.item()) == (8, 0)
    assert roles_of(own) == {"project.weight": "head", "gate_bias": "vector", "log_scale": "vector"}
    assert not [name for name in Fp8Scales(model, torch.device("cpu")).matmuls if "pointer" in name]


def test_reach_0_and_classifiers_have_no_parameters_for_it():
    for model in (build(reach=0), Classifier(build().config, VOCAB, 3)):
        assert not [name for name in model.state_dict() if "pointer" in name]
        assert model.config.pointer_reach == 0


def test_flops_count_its_projection_and_the_keys_that_it_sees():
    more = flops_per_token(build(), 10) - flops_per_token(build(reach=0), 10)
    keys = sum(min(t, REACH) for t in range(10)) / 10
    assert more == pytest.approx(6 * WIDTH * (3 * WIDTH + 1) + 6 * WIDTH * keys)
