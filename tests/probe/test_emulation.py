"""The emulated recipes. tests/gpu/test_quantizers.py holds them to the libraries' quantizers."""

import pytest

torch = pytest.importorskip("torch")
emulation = pytest.importorskip("fp4audit.probe.numerics.emulation")
Scheme, quantize = emulation.Scheme, emulation.quantize


@pytest.mark.parametrize(
    ("recipe", "pass_", "error"),
    [
        ("nvfp4", "fprop", 0.146),
        ("nvfp4", "dgrad", 0.177),
        ("nvfp4", "wgrad", 0.167),
        ("mxfp8", "fprop", 0.038),
        ("fp8", "fprop", 0.038),
        ("fp8", "dgrad", 0.059),
    ],
)
def test_the_errors_of_gaussian_operands(recipe, pass_, error):
    a, b = torch.randn(2, 512, 1024, generator=torch.Generator().manual_seed(0)).bfloat16()
    left, right = emulation.RECIPES[recipe][pass_]

    result = quantize(a, left).dequantize() @ quantize(b, right).dequantize().T

    exact = a.float() @ b.float().T
    assert float((result - exact).norm() / exact.norm()) == pytest.approx(error, rel=0.03)


def test_four_bit_ties_go_to_even_and_large_values_saturate():
    values = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 7.0, -0.3])

    assert emulation.nearest(values, "e2m1").tolist() == [0, 1, 1, 2, 2, 4, 4, 6, -0.5]


def test_stochastic_rounding_is_unbiased_and_leaves_the_random_state_alone():
    x = torch.tensor([6.0, *[4.5] * 15]).repeat(4096, 1)
    state = torch.get_rng_state()

    values = quantize(x, Scheme("e2m1", (1, 16), "e4m3", stochastic=True)).dequantize()[:, 1:]

    assert values.unique().tolist() == pytest.approx([4, 6])
    assert float(values.mean()) == pytest.approx(4.5, abs=0.02)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("recipe", emulation.RECIPES)
def test_ragged_shapes_and_zeros(recipe):
    x = torch.ones(19, 45)
    x[:16] = 0

    for scheme in emulation.RECIPES[recipe]["fprop"]:
        assert torch.allclose(quantize(x, scheme).dequantize(), x)
