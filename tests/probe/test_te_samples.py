"""The samples of Transformer Engine's GEMMs. Constructed: its tensors are imitated."""

import gc
import weakref
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

from torch.utils.weak import WeakIdKeyDictionary  # noqa: E402

from fp4audit.probe.graphs.aliases import alias  # noqa: E402
from fp4audit.probe.numerics import samples  # noqa: E402
from fp4audit.probe.numerics.decoding import first_rows  # noqa: E402
from fp4audit.probe.numerics.emulation import RECIPES, quantize  # noqa: E402
from fp4audit.probe.numerics.of_te import TeSampler  # noqa: E402
from fp4audit.probe.numerics.samples import GRADIENT, INPUT, WEIGHT  # noqa: E402
from fp4audit.probe.operands.te import Originals, TeGemm  # noqa: E402

ROWS, INPUTS, OUTPUTS = 640, 160, 192
SIZES = torch.tensor([224, 288])
OF_TE = {"__module__": "transformer_engine"}
Storage = type("MXFP8TensorStorage", (), OF_TE)
Grouped = type("GroupedTensorStorage", (), OF_TE)
Quantizer = type("MXFP8Quantizer", (), OF_TE | {"dtype": None})


def made(class_, **fields):
    vars(instance := class_()).update(fields)
    return instance


@pytest.fixture
def tap():
    def quietly(work, *arguments):
        return work(*arguments)

    torch.manual_seed(0)
    return SimpleNamespace(originals=Originals(quietly, None), quietly=quietly)


def product(left, right):
    a, b = (quantize(each, RECIPES["mxfp8"]["fprop"][0]).dequantize() for each in (left, right))
    return a @ b.T


def cast(tap, tensor, seed):
    storage = made(Storage, _rowwise_data=torch.empty(tensor.shape, dtype=torch.uint8))
    tap.originals._cast(seed, tensor)(storage)
    return storage


def figures(tap, pass_, gemm, run):
    sampler = TeSampler(tap, None, pass_, gemm)
    (call,) = sampler.calls(run())
    return {name: float(value) for name, value in call.figures().items()}


def wgrad_figures(tap, x, dy, result):
    args = (x, False, dy, True, None, None, None, None, None, False, None, True, 0, 0, False)
    return figures(tap, "wgrad", TeGemm.dense(args, {}), lambda: [result])


@pytest.mark.parametrize("is_mixed_up", [False, True])
def test_an_offloaded_input_is_judged_against_what_the_forward_pass_cast(tap, is_mixed_up):
    inputs, gradient = torch.randn(2, ROWS, INPUTS), torch.randn(ROWS, OUTPUTS)
    x, other = (cast(tap, each, INPUT) for each in inputs)

    x._rowwise_data = other._rowwise_data if is_mixed_up else x._rowwise_data.clone()
    result = product(gradient.T, inputs[int(is_mixed_up)].T)
    found = wgrad_figures(tap, x, cast(tap, gradient, GRADIENT), result)

    expected = 2**0.5 if is_mixed_up else found["recipe_error"]
    assert found["error"] == pytest.approx(expected, rel=0.05)


def test_graphs_know_an_offloaded_input_and_let_its_sample_go(tap):
    x = made(Storage, _rowwise_data=torch.empty(ROWS, INPUTS, dtype=torch.uint8))
    captured = [alias(x)]
    x._rowwise_data = x._rowwise_data.clone()
    captured.append(alias(x))
    in_forward, in_backward = alias(captured, WeakIdKeyDictionary())
    in_forward._rowwise_data = in_forward._rowwise_data.clone()

    tap.originals._cast(INPUT, torch.randn(ROWS, INPUTS))(in_forward)
    del in_forward
    kept = weakref.ref(tap.originals.get(in_backward).amax)
    del in_backward
    gc.collect()

    assert kept() is None


@pytest.mark.parametrize(("piece_bytes", "rows"), [(1 << 23, 4096), (1 << 21, 1024), (1, 512)])
def test_a_fused_result_is_sampled_alike_in_any_pieces(monkeypatch, piece_bytes, rows):
    monkeypatch.setattr(samples, "_PIECE_BYTES", piece_bytes)
    x, heights = torch.randn(4096, 256), []

    def widened(piece):
        heights.append(len(piece))
        return piece.repeat(1, 2) * 3

    found = samples.sample_of_result(widened, [x], INPUT)

    assert max(heights) == rows
    torch.testing.assert_close(found[:4], samples.sample_of(widened(x), INPUT)[:4])


def grouped(data, sizes=SIZES, quantizer=None):
    fields = {"logical_shape": tuple(data.shape), "num_tensors": len(SIZES), "first_dims": sizes}
    return made(Grouped, rowwise_data=data.view(-1), quantizer=quantizer, **fields)


def cast_groups(tap, tensor, seed, sizes=SIZES):
    result = grouped(torch.empty(tensor.shape, dtype=torch.uint8), sizes, Quantizer())
    tap.originals._cast_groups(seed, tensor, None, len(SIZES), sizes)(result)
    return result


def tokens(width):
    """The second expert's are much larger, and the spare rows hold no numbers."""
    values = torch.randn(ROWS, width)
    values[SIZES[0] :] *= 1000
    values[SIZES.sum() :] = torch.nan
    return values


@pytest.mark.parametrize("is_one_weight", [False, True])
@pytest.mark.parametrize("expert", [0, 1])
def test_a_grouped_fprop_is_judged_by_its_first_expert(tap, is_one_weight, expert):
    x, weights, out = tokens(INPUTS), torch.randn(2, OUTPUTS, INPUTS), tokens(OUTPUTS)
    biases, own = 10 * torch.randn(2, OUTPUTS), slice(SIZES[0])
    given = {"B": cast_groups(tap, x, INPUT), "out": grouped(out), "bias": grouped(biases, None)}
    if is_one_weight:
        given["A"] = cast_groups(tap, weights.flatten(0, 1), INPUT, None)
    else:
        given["A"] = [cast(tap, each, WEIGHT) for each in weights]

    def run():
        out[own] = product(x[own], weights[expert]) + biases[0]

    found = figures(tap, "fprop", TeGemm.of_first_expert(given), run)

    assert found["error"] == pytest.approx(2**0.5 if expert else found["recipe_error"], rel=0.05)


@pytest.mark.parametrize("is_one_weight", [False, True])
@pytest.mark.parametrize(("count", "error"), [(224, 0.038), (192, (1 / 7) ** 0.5)])
def test_a_grouped_wgrad_adds_up_its_own_experts_tokens(tap, is_one_weight, count, error):
    x, dy, sums = tokens(INPUTS), tokens(OUTPUTS), 100 * torch.randn(2, OUTPUTS, INPUTS)
    given = {"A": cast_groups(tap, x, INPUT), "B": cast_groups(tap, dy, GRADIENT)}
    given["out"] = grouped(sums.flatten(0, 1), None) if is_one_weight else list(sums)
    gemm = TeGemm.of_first_expert(given | {"layout": "NT", "accumulate": True})

    found = figures(tap, "wgrad", gemm, lambda: sums[0].add_(product(dy[:count].T, x[:count].T)))

    assert found["error"] == pytest.approx(error, rel=0.1)
    assert found["recipe_error"] == pytest.approx(0.038, rel=0.1)


def test_tokens_that_arrive_in_mxfp8_are_read():
    values = torch.randn(ROWS, INPUTS) * torch.logspace(-3, 3, INPUTS)
    exact = quantize(values, RECIPES["mxfp8"]["fprop"][0])
    arrived = grouped(exact.values.to(torch.float8_e4m3fn).view(torch.uint8), quantizer=Quantizer())
    arrived.scale_inv = exact.scales.to(torch.float8_e8m0fnu).view(-1)
    arrived._with_gemm_swizzled_scales = False

    assert torch.equal(first_rows(arrived, 256).float(), exact.dequantize()[:256])


def test_a_graph_sees_the_sizes_of_a_grouped_tensor(tap):
    assert alias(grouped(tokens(INPUTS))).first_dims is SIZES
