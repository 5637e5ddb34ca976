"""The arithmetic of `bench`, on the B300 times in Transformer Engine's GEMM profiling tutorial."""

import pytest
from support import fp4audit

from fp4audit.bench import store
from fp4audit.bench.architecture import Architecture, workload_of
from fp4audit.bench.record import Measurement, Record, Timing

RECIPES = ("bf16", "current", "delayed", "mxfp8", "nvfp4")
# Milliseconds. Times by shape are published only for Fprop under autocast.
FPROP = {
    "QKV": (1.071, 0.605, 0.503, 0.579, 0.392),
    "attention output": (0.307, 0.317, 0.231, 0.269, 0.256),
    "MLP up": (1.393, 0.924, 0.850, 0.924, 0.635),
    "MLP down": (1.426, 1.033, 0.901, 1.076, 0.649),
}
LAYER = {
    ("autocast", "dgrad"): (4.290, 3.063, 2.621, 3.045, 2.189),
    ("autocast", "wgrad"): (4.272, 3.205, 2.695, 3.092, 2.331),
    ("pre-quantized", "fprop"): (4.250, 2.158, 2.555, 2.365, 1.254),
    ("pre-quantized", "dgrad"): (4.434, 2.329, 2.745, 2.397, 1.305),
    ("pre-quantized", "wgrad"): (4.418, 2.325, 2.822, 2.400, 1.205),
}


@pytest.fixture(scope="module", params=["Fprop time", "work"])
def published(request, tmp_path_factory):
    """No result may depend on how the other totals are shared among the shapes."""
    workload = workload_of(Architecture(4096, 16384, 31, 512, 24, 32), "the tutorial", [])
    how = f"published totals, shared among the shapes by {request.param}"
    record = Record(workload, gpu="NVIDIA B300 SXM6 AC", constructed=how)
    for column, recipe in enumerate(RECIPES):
        weights = {
            shape.name: shape.flops if request.param == "work" else FPROP[shape.name][column]
            for shape in workload.shapes
        }
        for name, weight in weights.items():
            share = weight / sum(weights.values())
            times = {key: row[column] * share for key, row in LAYER.items()}
            times["autocast", "fprop"] = FPROP[name][column]
            for mode in ("autocast", "pre-quantized"):
                passes = {p: Timing([[1000 * ms]]) for (m, p), ms in times.items() if m == mode}
                record.measurements.append(Measurement(name, recipe, mode, passes))
    path = tmp_path_factory.mktemp("published") / "b300.bench.json"
    store.save(record, path)
    return path


def nvfp4(figures, mode="autocast"):
    return next(f for f in figures if (f["recipe"], f["mode"]) == ("nvfp4", mode))


def test_the_published_speedups(published):
    document = fp4audit("bench", published, "--format", "json").json
    shapes = {shape["name"]: nvfp4(shape["figures"]) for shape in document["shapes"]}
    speedups = (
        nvfp4(document["layer"])["fprop_speedup"]["mxfp8"],
        shapes["MLP down"]["fprop_speedup"]["mxfp8"],
        shapes["attention output"]["fprop_speedup"]["mxfp8"],
        nvfp4(document["model"])["speedup"]["bf16"],
        nvfp4(document["model"], "pre-quantized")["speedup"]["bf16"],
    )
    assert [round(speedup, 2) for speedup in speedups] == [1.47, 1.66, 1.05, 1.98, 3.48]
    assert nvfp4(document["model"])["total_us"] == pytest.approx(154_869, rel=1e-3)
    layer = nvfp4(document["layer"])
    assert round(layer["quantize_us"] / layer["total_us"], 2) == 0.42
    assert document["winners"] == {"autocast": "nvfp4", "pre-quantized": "nvfp4"}


def test_attention_output_is_flagged_and_kept_in_fp8(published):
    shapes = fp4audit("bench", published, "--format", "json").json["shapes"]
    assert [shape["name"] for shape in shapes if shape["flag"]] == ["attention output"]
    assert [shape["recommended"] for shape in shapes] == ["nvfp4", "delayed", "nvfp4", "nvfp4"]


def test_the_text_says_so_and_claims_no_more(published):
    text = fp4audit("bench", published).text
    assert (
        "1.47x in Fprop (QKV 1.48x, attention output 1.05x, MLP up 1.46x, MLP down 1.66x)" in text
    )
    assert "CONSTRUCTED" in text and "Convergence is not judged" in text
    assert "NVFP4?" in text and "no kernel's name confirms" in text
