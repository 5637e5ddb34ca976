"""Real storages of every format. Allocating them needs no Blackwell."""

import pytest


def make_quantizer(kind, **usage):
    import transformer_engine.pytorch as te
    import transformer_engine_torch as tex

    if kind == "nvfp4":
        return te.NVFP4Quantizer(**usage)
    if kind == "mxfp8":
        return te.MXFP8Quantizer(tex.DType.kFloat8E4M3, **usage)
    if kind == "block":
        return te.Float8BlockQuantizer(tex.DType.kFloat8E4M3, block_scaling_dim=1, **usage)
    return te.Float8CurrentScalingQuantizer(tex.DType.kFloat8E5M2, device="cuda", **usage)


@pytest.mark.parametrize("internal", [False, True])
@pytest.mark.parametrize("shape", [(256, 512), (2, 128, 512)])
@pytest.mark.parametrize(("rowwise", "columnwise"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("nvfp4", ("nvfp4", "e2m1", None)),
        ("mxfp8", ("mxfp8", "e4m3", None)),
        ("block", ("fp8", "e4m3", "block")),
        ("current", ("fp8", "e5m2", "current")),
    ],
)
def test_format_and_shape(kind, expected, rowwise, columnwise, shape, internal, recwarn):
    import torch

    from fp4audit.probe.backends.te_storage import read_operand

    quantizer = make_quantizer(kind, rowwise=rowwise, columnwise=columnwise)
    quantizer.internal = internal
    storage = quantizer.make_empty(shape, dtype=torch.bfloat16, device="cuda")
    recwarn.clear()

    operand = read_operand(storage)

    assert operand.format[:3] == expected
    assert (operand.rows, operand.columns) == (256, 512)
    assert not recwarn.list
