"""`compare` on constructed sketches, with errors such as were measured against BF16 on an H100."""

import base64

import numpy as np
import pytest
from support import fp4audit, recording, saved

from fp4audit.audit.model import Rank, Sketch

RULE = "gradient-differs"
LAYERS = [f"layers.{block}.{name}" for block in range(12) for name in ("up", "down")]
EXPERTS = [f"layers.12.experts.{number}.up" for number in range(8)]
BLOCK = ["layers.5.up", "layers.5.down"]


def encoded(kind, seed, size, element, error=0.0, gain=1.0):
    exact, noise = np.linalg.qr(np.random.default_rng(seed).normal(size=(size, 2)))[0].T
    sums = gain * exact + error * noise
    scale = np.abs(sums).max() / np.iinfo(element).max or 1
    numbers = np.nan_to_num(np.round(sums / scale)).astype(element)
    return f"{kind} {scale} {base64.b64encode(numbers.tobytes()).decode()}"


def sketched(
    error=0.0, others=None, factor=1.0, parted=(0, 0), kind="plain", layers=LAYERS, data="ab",
    name="clean_current",
):  # fmt: skip
    """`others` has some layers' own error and gain, and `parted` the weights' error by step."""
    audit = recording(name)
    for step, apart in zip((1, 12), parted, strict=True):
        for seed, module in enumerate(layers):
            own, gain = (others or {}).get(module, (error, 1))
            gradient = encoded("1x64x64", seed, 128, "i1", own * factor, gain * factor)
            weights = encoded(kind, seed, 32, "<i2", apart)
            audit.sketches.append(Sketch(0, module, step, gradient, weights, data))
    audit.format = None
    return audit


@pytest.fixture
def compare(tmp_path, tmp_path_factory):
    def run(candidate, *options, base=None):
        paths = saved(base or sketched(), tmp_path_factory.mktemp("a")), saved(candidate, tmp_path)
        return fp4audit("compare", *paths, *(options or ("--format", "json")))

    return run


@pytest.mark.parametrize(
    ("error", "others", "named"),
    [
        (0.07, {"layers.5.up": (0.34, 1)}, []),
        (0.32, {"layers.5.up": (0.55, 1)}, []),
        (0.07, {"layers.5.up": (0.37, 1)}, ["layers.5.up"]),
        (0.2, {"layers.5.up": (0.6, 0.4)}, ["layers.5.up"]),
        (0.32, dict.fromkeys(BLOCK, (0.16, 0.5)), BLOCK),
        (0.07, dict.fromkeys(LAYERS[:16], (0.03, 0.5)), LAYERS[:16]),
        (0.07, dict.fromkeys(BLOCK, (0, 0)), BLOCK),
        (0, dict.fromkeys(LAYERS, (0.46, 0.3)), LAYERS),
    ],
)
@pytest.mark.parametrize("factor", [1, 1024])
def test_which_layers_stand_out(compare, error, others, named, factor):
    result = compare(sketched(error, others, factor))

    modules = [module for each in result.findings(RULE) for module in each["modules"]]
    # Under a common factor, nothing tells a halved majority from a doubled minority.
    is_turned = factor > 1 and len(named) == 16
    assert (result.code, modules) == (int(bool(named)), LAYERS[16:] if is_turned else named)


@pytest.mark.parametrize(("error", "gain", "code"), [(0.65, 0.8, 0), (0.9, 0.3, 1), (0.1, 0.5, 1)])
def test_experts_may_be_routed_otherwise_but_not_halved(compare, error, gain, code):
    runs = [
        sketched(0, x, layers=LAYERS + EXPERTS) for x in ({}, dict.fromkeys(EXPERTS, (error, gain)))
    ]
    for run in runs:
        run.layers[0].module = EXPERTS[0]

    result = compare(runs[1], base=runs[0])

    assert result.code == code
    assert result.json["gradients"]["layers"][-1]["module"] == "layers.12.experts.*.up"


@pytest.mark.parametrize(
    ("options", "step", "why"),
    [
        ({"parted": (0, 0.002)}, 12, ""),
        ({"parted": (0, 0.004)}, 1, "in step 12, the weights differ, by 0.4%"),
        ({"parted": (0.03, 0.03)}, None, "in step 1, the weights differ"),
        ({"parted": (0.1, 0.1), "kind": "quantized"}, 12, ""),
        ({"parted": (1, 1), "kind": "quantized"}, None, "the weights differ"),
        ({"name": "clean_delayed"}, 12, ""),
        ({"parted": (0, 0.02), "name": "clean_delayed"}, None, "delayed scaling"),
        ({"data": "cd"}, None, "different data"),
        ({"data": None}, None, "not known"),
        ({"others": {"layers.5.up": (np.nan, 1)}}, None, "not finite"),
        ({"layers": ["renamed"]}, None, "share no layer"),
        ({"layers": []}, None, "has no sketches"),
    ],
)
def test_which_step_is_compared(compare, options, step, why):
    result = compare(sketched(0.07, **options))

    gradients = result.json["gradients"]
    assert (result.findings(RULE), gradients["step"]) == ([], step)
    assert why in (gradients["why_not"] or "")
    assert ("gradients are not compared" in " ".join(result.json["notes"])) == (step is None)


def test_rounding_does_not_hide_that_quantized_weights_have_moved(compare):
    candidate = sketched(0.07, parted=(0.03, 0.06), kind="quantized")

    assert compare(candidate, base=sketched(parted=(0, 0.02))).json["gradients"]["step"] == 1


def test_a_later_stage_needs_no_data_and_another_shard_is_left_out(compare):
    runs = sketched(), sketched(0.07, {"layers.9.up": (0.9, 1), "layers.11.up": (1, 0)})
    for run in runs:
        run.ranks.append(Rank(1))
        for each in (each for each in run.sketches if each.module in LAYERS[12:]):
            each.rank, each.data = 1, None
    for each in (each for each in runs[1].sketches if each.module == "layers.11.up"):
        each.gradient = each.gradient.replace("1x64x64", "1x64x64@0+100")

    gradients = compare(runs[1], base=runs[0]).json["gradients"]

    assert [(x["module"], x["rank"]) for x in gradients["layers"] if x["stands_out"]] == [
        ("layers.9.up", 1)
    ]
    assert gradients["left_out"] == ["layers.11.up"]


def test_the_cause_comes_first_and_a_layer_can_be_waived(compare, tmp_path):
    halved, page = sketched(0.07, dict.fromkeys(BLOCK, (0.03, 0.5))), tmp_path / "page.html"
    (config := tmp_path / "waiver.toml").write_text(
        f'[[allow]]\nmodules = "layers.5.*"\nrule = "{RULE}"\nreason = "scaled on purpose"'
    )

    first_screen = "\n".join(compare(halved, "-o", page).stdout.splitlines()[:12])

    for text in (first_screen, page.read_text()):
        assert "layers.5.{up, down}" in text and "times 0.50" in text
    assert compare(halved, "--config", config).code == 0


def test_a_damaged_sketch_is_refused(compare):
    audit = sketched()
    audit.sketches[0].gradient = "damaged"

    result = compare(audit)

    assert result.code == 2 and "the sketch of layers.0.up is damaged" in result.stderr
