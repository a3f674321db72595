"""The fp8 composites: the cast bit for bit, and the layers against eager fp8's own error."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import reference
from cases import FP8_CASES, fp8_sites
from comparison import DEVICE, assert_close, error, evaluate, randn
from gatefuse.kernels import eager, fp8, fused
from gatefuse.kernels.fp8 import E4M3, E5M2
from gatefuse.kernels.fused import _linear_cross_entropy as chunked
from gatefuse.kernels.fused._fp8 import cast, heads, loss, mlp, recurrence
from gatefuse.kernels.fused._fp8.cast import fp8_cast
from gatefuse.recipes.base import machine

pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not machine.has_fp8(), reason="needs fp8")


def exact_loss(x, weight, target, sites, other=None):
    if other is None:
        return eager.linear_cross_entropy(x, weight, target, reduction="sum")
    return reference.mixture_loss(x, weight, target, other)


EXACT = {
    "fp8_linear": lambda x, weight, sites: x @ weight.T,
    "fp8_mlp": lambda x, up_weight, down_weight, sites: eager.swiglu_mlp(x, up_weight, down_weight),
    "fp8_recurrence": lambda x, w_in, gate_bias, w_out, resets, activation, state_shift, sites: (
        eager.packed_scan(x @ w_in.T, gate_bias, None, resets, activation, state_shift)[0] @ w_out.T
    ),
    "fp8_qk_norm": lambda x, weight, key_shift, resets, head_dim, rope, sites: eager.qk_norm(
        (x @ weight.T).unflatten(2, (3, -1, head_dim)), key_shift, resets, rope
    ),
    "fp8_loss": exact_loss,
}


def site(scale):
    return torch.tensor([scale, 0.0], device=DEVICE)


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_cast_rounds_every_bf16_as_torch_does_and_saturates(dtype):
    x = torch.arange(2**16).short().view(torch.bfloat16).view(256, 256).to(DEVICE)
    largest = torch.finfo(dtype).max
    wanted = x.float().clamp(-largest, largest).to(dtype).float()
    got = fp8_cast(x, dtype, site(1.0)).rows.float()
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


@given(st.integers(1, 300), st.integers(1, 300), st.booleans(), st.integers(-3, 6))
def test_cast_writes_both_layouts_padded_with_zeros_and_raises_the_peak(rows, width, flip, power):
    x = randn(width, rows).T if flip else randn(rows, width, dtype=torch.bfloat16)
    got = fp8_cast(x, E4M3, own := site(2.0**power))
    wanted = torch.zeros(16 * math.ceil(rows / 16), 16 * math.ceil(width / 16), device=DEVICE)
    wanted[:rows, :width] = (x.float() * 2.0**power).to(E4M3).float()
    assert torch.equal(got.rows.float(), wanted)
    assert torch.equal(got.columns.float(), wanted.T)
    assert got.columns.is_contiguous()
    assert got.unit == 2.0**-power
    fp8_cast(x / 2, E4M3, own)
    assert own.tolist() == [2.0**power, x.abs().max()]


@pytest.mark.parametrize(
    ("case", "path"),
    [(case, "this GPU's") for case in FP8_CASES]
    + [(case, "portable") for case in FP8_CASES if case.startswith(("fp8_loss", "fp8_mlp"))],
)
def test_is_as_close_to_float64_as_eager_fp8(case, path, monkeypatch):
    for module in (loss, mlp) if path == "portable" else ():
        monkeypatch.setattr(module, "is_hopper", lambda device: False)
    name, arguments = case.partition("-")[0], FP8_CASES[case]()

    def run(function, dtype=None):
        sites = fp8_sites(name)
        return evaluate(lambda **given: function(**given, sites=sites), arguments, dtype)

    got, baseline = run(getattr(fused, name)), run(getattr(eager, name))
    for key, wanted in run(EXACT[name], torch.float64).items():
        assert got[key].dtype == baseline[key].dtype, key
        assert error(baseline[key], wanted) < 0.15, key
        assert error(got[key], wanted) <= max(1.5 * error(baseline[key], wanted), 3e-3), key
        if wanted.numel() > 1000:  # rounding averages out, and a wrong factor does not
            assert abs((got[key] * wanted).sum() / wanted.square().sum() - 1) < 0.03


def test_mlp_epilogues_find_the_peaks_of_the_portable_path(monkeypatch):
    arguments, peaks = FP8_CASES["fp8_mlp"](), []
    for _ in range(2):
        sites = fp8_sites("fp8_mlp")
        evaluate(fused.fp8_mlp, arguments | {"sites": sites})
        peaks.append(torch.stack(sites)[:6, 1])
        monkeypatch.setattr(mlp, "is_hopper", lambda device: False)
    torch.testing.assert_close(*peaks, rtol=0.07, atol=0)


@pytest.mark.parametrize(
    ("op", "module"),
    [("fp8_recurrence", recurrence), ("fp8_qk_norm", heads)],
    ids=["scan", "heads"],
)
def test_mixers_write_what_the_casts_would_and_find_their_peaks(op, module, monkeypatch):
    arguments, results = FP8_CASES[op](), []
    for _ in range(2):
        sites = fp8_sites(op)
        results.append(evaluate(getattr(fused, op), arguments | {"sites": sites}))
        results[-1]["peaks"] = torch.stack(sites)[:, 1].log()
        monkeypatch.setattr(module, "MULTIPLE", 1000)
    for key, wanted in results[1].items():  # which has been rounded to bf16 before each cast
        assert_close(results[0][key], wanted, 1e-2 if key == "peaks" else 3e-2)


@pytest.mark.parametrize(
    ("width", "stream"), [(200, torch.bfloat16), (37, torch.float32), (48, None)], ids=str
)
def test_norm_writes_what_a_cast_would_and_has_the_norms_gradients(width, stream):
    arguments = {
        "x": randn(3, 91, width, dtype=torch.bfloat16),
        "residual": stream and randn(3, 91, width, dtype=stream),
        "gain": randn(width),
        "weight": randn(20, width, scale=0.2),
    }

    def run(norm):
        def layer(x, residual, gain, weight):
            normed, summed = norm(x, residual, gain, sites[0])
            return fused.fp8_linear(normed, weight, sites), summed

        sites = fp8_sites("fp8_linear")
        return evaluate(layer, arguments) | {"peaks": torch.stack(sites)[:, 1].log()}

    got = run(fused.fp8_norm)
    for key, wanted in run(lambda *inputs: fused.add_rms_norm(*inputs[:3])).items():
        assert_close(got[key], wanted, 2e-2 if key in ("output 0", "d_weight") else 4e-3)


def layers_around_a_norm(name, between=lambda y: y, norm=fused.fp8_norm):
    """The results of a layer, a norm and a linear layer, and how many casts were launched."""
    arguments, sites, after = FP8_CASES[name](), fp8_sites(name), fp8_sites("fp8_linear")
    layer = getattr(fused, name)
    shape = layer(**arguments, sites=[each.clone() for each in sites]).shape
    arguments |= {
        "residual": randn(*shape, dtype=torch.bfloat16),
        "gain": randn(shape[-1]),
        "last": randn(20, shape[-1], scale=0.2),
    }

    def layers(residual, gain, last, **own):
        normed, summed = norm(between(layer(**own, sites=sites)), residual, gain, after[0])
        return fused.fp8_linear(normed, last, after), summed

    launches, launch = [], cast.launch
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(cast, "launch", lambda *a, **k: launches.append(launch(*a, **k)))
        results = evaluate(layers, arguments)
    return results | {"peaks": torch.stack(sites)[:, 1]}, len(launches)


@pytest.mark.parametrize("name", ["fp8_linear", "fp8_mlp", "fp8_recurrence"])
def test_norm_casts_the_gradient_of_the_layer_before_it_as_that_would(name):
    torch.manual_seed(0)
    got, casts = layers_around_a_norm(name)
    torch.manual_seed(0)
    apart, casts_apart = layers_around_a_norm(name, between=torch.clone)
    assert casts == casts_apart - 1
    for key, wanted in apart.items():
        assert_close(got[key], wanted, 2e-3)


@pytest.mark.parametrize("change", ["hook", "second use"])
def test_gradient_that_changes_between_the_norm_and_the_layer_is_cast_again(change):
    def doubled(y, residual, gain, site):
        if change == "hook":
            y.register_hook(lambda gradient: 2 * gradient)
        twice = 3 * y if change == "second use" else 0  # its gradient arrives after the norm's
        normed, summed = fused.fp8_norm(y, residual, gain, site)
        return normed, summed + twice

    torch.manual_seed(0)
    got, _ = layers_around_a_norm("fp8_linear", norm=doubled)
    torch.manual_seed(0)
    apart, _ = layers_around_a_norm("fp8_linear", between=torch.clone, norm=doubled)
    for key in ("d_x", "d_weight"):
        assert_close(got[key], apart[key], 2e-3)


@pytest.mark.skipif(not mlp.is_hopper(torch.device(DEVICE)), reason="other GPUs add in the norm")
@pytest.mark.parametrize(("rows", "width"), [(75, 144), (9, 272)])
def test_mlp_adds_its_output_to_the_stream_that_came_with_its_input(rows, width):
    arguments = {
        "x": randn(2, rows, width, dtype=torch.bfloat16),
        "stream": randn(2, rows, 2 * width, dtype=torch.bfloat16)[..., ::2],
        "up": randn(2 * 144, width, scale=0.1),
        "down": randn(width, 144, scale=0.2),
    }

    def inside(x, stream, up, down):
        sites = fp8_sites("fp8_mlp")
        x = fp8.written(x, fp8_cast, sites[0])._replace(stream=stream)
        return fused.fp8_mlp(x, up, down, sites).stream

    def after(x, stream, up, down):
        return fused.fp8_mlp(x, up, down, fp8_sites("fp8_mlp")) + stream

    got = evaluate(inside, arguments)
    for key, wanted in evaluate(after, arguments).items():
        assert_close(got[key], wanted, 1e-3)


def test_weights_are_cast_together_as_each_would_be_alone():
    weights, sites = [randn(300, 37), randn(70, 290).T], [site(4.0), site(32.0)]
    casts = cast.fp8_cast_weights(weights[0], sites[0], weights[1], sites[1])
    for weight, got, own in zip(weights, casts, sites, strict=True):
        alone = site(own[0].item())
        for part, wanted in zip(got, fp8_cast(weight, E4M3, alone), strict=True):
            assert torch.equal(part.float(), wanted.float())
        assert torch.equal(own, alone)


def test_loss_adds_further_chunks_to_the_parts_of_the_weights_gradient(monkeypatch):
    arguments, results = FP8_CASES["fp8_loss-long"](), []
    monkeypatch.setattr(chunked, "MODEST_BYTES", 1)
    for parts in (4, 2):  # for 3 chunks
        monkeypatch.setattr(loss, "PARTS", parts)
        results.append(evaluate(fused.fp8_loss, arguments | {"sites": fp8_sites("fp8_loss")}))
    assert_close(results[1]["d_weight"], results[0]["d_weight"], 4e-3)


@pytest.mark.parametrize("path", ["this GPU's", "portable"])
def test_mixture_is_the_same_in_one_chunk_as_in_several(path, monkeypatch):
    if path == "portable":
        monkeypatch.setattr(loss, "is_hopper", lambda device: False)
    arguments = FP8_CASES["fp8_loss-mixture"]() | {"sites": fp8_sites("fp8_loss")}
    whole = evaluate(fused.fp8_loss, arguments)
    monkeypatch.setattr(chunked, "MODEST_BYTES", 1)
    for key, got in evaluate(fused.fp8_loss, arguments).items():
        assert_close(got, whole[key], 4e-3)


def test_mixture_keeps_the_weights_gradient_where_the_softmax_has_a_small_share():
    arguments = FP8_CASES["fp8_loss-mixture"]()
    losses = eager.linear_cross_entropy(
        arguments["x"], arguments["weight"], arguments["target"], reduction="none"
    )
    arguments |= {"other": math.log(100) - losses, "sites": fp8_sites("fp8_loss")}
    got, wanted = (
        evaluate(fused.fp8_loss, arguments),
        evaluate(exact_loss, arguments, torch.float64),
    )
    for key in ("d_x", "d_weight"):
        assert_close(got[key], wanted[key], 0.15)


def test_loss_redoes_the_rows_whose_likely_classes_come_late():
    x, weight = randn(200, 32).sign(), randn(1000, 32).sign() / 8  # exact in fp8
    weight[900] = x[150] / 2
    target = torch.arange(200, device=DEVICE)
    arguments = {"x": x, "weight": weight, "target": target, "sites": [site(64.0), site(64.0)]}
    got, wanted = evaluate(fused.fp8_loss, arguments), evaluate(EXACT["fp8_loss"], arguments)
    assert_close(got["output 0"], wanted["output 0"], 1e-4)
    assert_close(got["d_x"][150], wanted["d_x"][150], 6e-2)
    assert_close(got["d_weight"], wanted["d_weight"], 6e-2)


def test_loss_survives_logits_far_above_the_targets():
    x, weight = randn(20, 32).sign(), 16 * randn(40, 32).sign()  # exact in fp8
    target = torch.arange(20, device=DEVICE)
    arguments = {"x": x, "weight": weight, "target": target, "sites": [site(4.0), site(2.0)]}
    got, wanted = evaluate(fused.fp8_loss, arguments), evaluate(EXACT["fp8_loss"], arguments)
    for key in wanted:
        assert_close(got[key], wanted[key], 2e-2)


@pytest.mark.parametrize(
    "name",
    [
        "fp8_linear",
        "fp8_mlp",
        pytest.param("fp8_recurrence", marks=pytest.mark.full),
        pytest.param("fp8_qk_norm", marks=pytest.mark.full),
        pytest.param("fp8_loss", marks=pytest.mark.full),
    ],
)
def test_compiles_into_one_graph_that_records_the_same_peaks(name, backend):
    torch.compiler.reset()
    compiler = "inductor" if DEVICE == "cuda" else "aot_eager"
    function, arguments, results = getattr(backend, name), FP8_CASES[name](), []
    for each in (function, torch.compile(function, fullgraph=True, backend=compiler)):
        sites = fp8_sites(name)
        results.append(evaluate(lambda f=each, s=sites, **a: f(**a, sites=s), arguments))
        results[-1]["sites"] = torch.stack(sites)
    tolerance = 1e-4 if name == "fp8_qk_norm" else 1e-6  # inductor computes RoPE's table itself
    for key, wanted in results[0].items():  # inductor rounds eager's SwiGLU at other places
        assert_close(results[1][key], wanted, tolerance if backend is fused else 5e-2)


@pytest.mark.parametrize("case", FP8_CASES)
def test_operands_have_the_sizes_and_layouts_that_cublas_needs(case, backend, monkeypatch):
    """A CPU checks none of this."""
    checked, matmul = [], loss.matmul

    def checking(a, a_unit, b, b_unit, dtype, **options):
        checked.append(a.is_contiguous() and b.is_contiguous() and b.dtype == E4M3)
        checked.append(a.shape[1] % 16 == len(b) % 16 == 0)
        checked.append(a_unit.dtype == b_unit.dtype == torch.float32)
        return matmul(a, a_unit, b, b_unit, dtype, **options)

    for module in (loss, fp8):
        monkeypatch.setattr(module, "matmul", checking)
    name = case.partition("-")[0]
    sites = fp8_sites(name)
    evaluate(lambda **given: getattr(backend, name)(**given, sites=sites), FP8_CASES[case]())
    assert checked
    assert all(checked)
