"""The embedding with its norm and a tied head's rows, against eager in float64."""

import pytest
import torch

from comparison import DEVICE, assert_close, randn
from gatefuse.kernels import eager, fused, select
from gatefuse.models import LanguageModel, ModelConfig

FULL = pytest.mark.full


def skewed_ids(vocab_size, *shape):
    """The commonest fills several blocks of sorted tokens, and some never occur."""
    return (vocab_size * torch.rand(shape) ** 6).long().to(DEVICE)


def results(backend, ids, weight, classes, eps, dtype, uses=(True, True)):
    weight = weight.detach().requires_grad_()
    outputs = backend.embed(ids, weight, classes, eps, dtype)
    torch.manual_seed(1)
    probes = [randn(*each.shape, dtype=torch.bfloat16) for each in outputs]
    terms = [
        (y * probe).sum() for y, probe, used in zip(outputs, probes, uses, strict=True) if used
    ]
    return *outputs, *torch.autograd.grad(sum(terms), weight)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float32, marks=FULL)], ids=str
)
@pytest.mark.parametrize("eps", [pytest.param(None, marks=FULL), 1e-6])
@pytest.mark.parametrize("head", ["whole", "sampled", "unused", "alone"])
def test_embed_matches_eager_and_repeats_its_bits(dtype, eps, head):
    ids, weight = skewed_ids(301, 3, 131), randn(301, 139, scale=0.02)
    classes = torch.randperm(301)[:50].sort().values.to(DEVICE) if head == "sampled" else None
    uses = head != "alone", head != "unused"
    got, again = (results(fused, ids, weight, classes, eps, dtype, uses) for _ in range(2))
    wanted = results(eager, ids, weight.double(), classes, eps, torch.float64, uses)
    assert (got[0].dtype, got[2].dtype) == (dtype, torch.float32)
    assert_close(got[0], wanted[0], 4e-3 if dtype == torch.bfloat16 else 1e-6)
    assert torch.equal(got[1].double(), wanted[1])
    assert_close(got[2], wanted[2], 1e-6)
    assert all(map(torch.equal, got, again))


@pytest.mark.parametrize("vocab_size", [2**16, 2**16 + 9])
def test_ids_that_share_their_low_bits_stay_apart(vocab_size):
    ids = torch.tensor([[3, 2**15 + 3, vocab_size - 6] * 3], device=DEVICE, dtype=torch.int32)
    arguments = ids, randn(vocab_size, 2), None, None, torch.float32
    assert_close(results(fused, *arguments)[2], results(eager, *arguments)[2])


def test_id_out_of_range_gives_nan_and_touches_no_row():
    ids = torch.tensor([[-1, 2, 5, 2**40]], device=DEVICE)
    x, _, gradient = results(fused, ids, randn(5, 8), None, None, torch.float32, (True, False))
    assert x[0].isnan().all(1).tolist() == [True, False, True, True]
    assert gradient.any(1).tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("change", ["none", "untied", "padding_idx", "hook", "norm's hook"])
def test_model_gets_the_gradient_of_its_own_modules(change):
    gradients = []
    for backend in ("fused", "eager"):
        torch.manual_seed(0)
        config = ModelConfig(16, 1, 16, 0, pointer_reach=0, tied_head=change != "untied")
        model = LanguageModel(config, 12, ops=select(norm=backend)).to(DEVICE)
        if backend == "eager":  # so that it calls its modules
            model.embedding.register_forward_hook(lambda *_: None)
        if change == "padding_idx":
            model.embedding.padding_idx = 0
        elif "hook" in change:
            hooked = model.embedding if change == "hook" else model.embedding_norm
            hooked.register_forward_hook(lambda _, __, x: x + 1)
        tokens, classes = skewed_ids(12, 2, 9), torch.arange(1, 12, 2, device=DEVICE)
        model.losses(tokens, tokens | 1, classes=classes).task.backward()
        gradients.append(model.embedding.weight.grad)
    assert_close(*gradients)
