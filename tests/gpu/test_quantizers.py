"""The emulation equals the libraries' own quantizers, wherever those are deterministic."""

import pytest

torch = pytest.importorskip("torch")
emulation = pytest.importorskip("fp4audit.probe.numerics.emulation")


@pytest.fixture(params=["gaussian", "heavy-tailed"])
def x(request):
    torch.manual_seed(0)
    values = torch.randn(512, 1024, device="cuda")
    if request.param == "heavy-tailed":
        values *= (3 * torch.randn_like(values)).exp() * 1e-4
        values[:16] = 0
    return values.bfloat16()


@pytest.mark.parametrize(("rows", "hadamard"), [(1, False), (16, False), (1, True)])
def test_nvfp4_equals_transformer_engines_reference(x, rows, hadamard):
    from transformer_engine.pytorch.custom_recipes import reference_nvfp4, reference_utils

    quantizer = reference_nvfp4.NVFP4QuantizerRef(
        reference_utils.Fp4Formats.E2M1, quant_tile_shape=(rows, 16), with_rht=hadamard
    )
    theirs = quantizer.quantize(x)
    scheme = emulation.Scheme("e2m1", (rows, 16), "e4m3", hadamard)

    ours = emulation.quantize(x.T.contiguous(), scheme)

    assert torch.equal(ours.values, reference_nvfp4.cast_from_fp4x2(theirs.data_t, torch.float32))
    scales = theirs.scale_t.view(torch.float8_e4m3fn).float()
    assert torch.equal(ours.scales.repeat_interleave(rows, 0), scales)


@pytest.mark.parametrize("element", ["e4m3", "e5m2"])
def test_mxfp8_equals_torchao(x, element):
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    exponents, values = to_mx(x, emulation.DTYPES[element], 32, ScaleCalculationMode.RCEIL)

    ours = emulation.quantize(x, emulation.Scheme(element, (1, 32), "pow2"))

    assert torch.equal(ours.values, values.float())
    assert torch.equal(
        ours.dequantize(), values.float() * exponents.float().repeat_interleave(32, 1)
    )


@pytest.mark.parametrize("dimensions", [0, 1, 2])
def test_fp8_equals_transformer_engines_kernels(x, dimensions):
    import transformer_engine.pytorch as te
    import transformer_engine_torch as tex

    from fp4audit.probe.operands.te import scheme_of

    e4m3, usage = tex.DType.kFloat8E4M3, {"rowwise": True, "columnwise": False}
    if dimensions:
        quantizer = te.Float8BlockQuantizer(e4m3, block_scaling_dim=dimensions, **usage)
    else:
        quantizer = te.Float8CurrentScalingQuantizer(e4m3, device="cuda", **usage)
    theirs = quantizer(x)

    ours = emulation.quantize(x, scheme_of(theirs))

    values = theirs._rowwise_data if dimensions else theirs._data
    assert torch.equal(ours.values, values.view(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("terms", [4096, 16384, 65536])
@pytest.mark.parametrize("mean", [0, 0.5, 4])
def test_fast_accumulation_loses_no_more_than_the_drift(terms, mean):
    from fp4audit.probe.numerics.comparison import Side, distance, drift, exact_product
    from fp4audit.probe.numerics.samples import Slab

    torch.manual_seed(0)
    a, b = (torch.randn(2, 128, terms, device="cuda") + mean).to(torch.float8_e4m3fn)
    one = torch.ones((), device="cuda")
    sides = [Side(Slab(None, x), None, None) for x in (a, b)]

    result = torch._scaled_mm(a, b.T, one, one, out_dtype=torch.float32, use_fast_accum=True)

    lost, allowed = float(distance(result, exact_product(*sides))), float(drift(*sides))
    print(f"{terms} terms of mean {mean}: lost {lost:.4f}, drift {allowed:.4f}")
    assert lost < allowed + 0.01
