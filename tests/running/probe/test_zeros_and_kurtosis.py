"""Two figures of slow harm: in a real job on the CPU, and on constructed products."""

import pytest
from support import JOBS, fp4audit

from fp4audit import report
from fp4audit.policy.settings import Settings
from fp4audit.verdict.judge import judge
from fp4audit.watch.gauges import gauges
from fp4audit.watch.series import Point
from fp4audit.watch.slow_harm import RULES

torch = pytest.importorskip("torch")


def look(folder, *arguments):
    saved, job = folder / "look.fp4audit", JOBS / "weak_channels.py"
    command = "check", "--profiler", "torch", "--save", saved, job, "--weak-from=5"
    fp4audit(*command, *arguments, cwd=folder)
    audit = report(saved).audit
    points, judged = [Point(12, 0, gauges(audit))], judge(audit, Settings(), ())
    return audit, points[0].gauges, [x for rule in RULES for x in rule.check(points, judged)]


def test_weak_channels_lose_their_gradients_in_nvfp4(tmp_path):
    audit, found, (finding,) = look(tmp_path, "nvfp4")

    assert found["zeroed"] == pytest.approx({"fc1": 0.1, "fc2": 0.1}, abs=0.03)
    assert found["error"] == pytest.approx({"fc1": 1, "fc2": 1}, abs=0.05)
    assert found["kurtosis"]["fc1"] == pytest.approx(3, abs=0.1)
    assert found["kurtosis"]["fc2"] > 15
    assert (finding.rule, finding.where.modules) == ("zeroed-gradients", ("fc1", "fc2"))
    assert "weak channels" in finding.cause
    assert {row.pass_ for row in audit.numerics if row.zeroed is not None} == {"wgrad"}
    assert {row.pass_ for row in audit.numerics if row.kurtosis is not None} == {"fprop"}


@pytest.mark.parametrize("arguments", ["mxfp8", "nvfp4 --dead", "nvfp4 --scale=0.3"])
def test_near_misses_keep_their_gradients(tmp_path, arguments):
    _, found, findings = look(tmp_path, *arguments.split())

    assert found["zeroed"] == pytest.approx({"fc1": 0, "fc2": 0}, abs=0.002)
    assert not findings


def figures_of(held=0.0, dtype=torch.float32, lost_rows=0, scale=1.0, device="cpu"):
    """An NVFP4 product that is added to a sum of `held` times its size."""
    from fp4audit.probe.numerics.comparison import Result, Side, compare
    from fp4audit.probe.numerics.emulation import RECIPES
    from fp4audit.probe.numerics.samples import Slab

    torch.manual_seed(0)
    a, b = (torch.randn(128, 256, device=device) * each for each in (scale, 1 / 16))
    scheme = RECIPES["nvfp4"]["fprop"][0]
    left, right = (Side(Slab(None, x), x.abs().max(), scheme) for x in (a, b))
    product = left.emulated() @ right.emulated().T
    product[:lost_rows] = 0
    base = (held * torch.randn_like(product)).to(dtype).float()
    return compare(left, right, Result((base + product).to(dtype).float(), dtype, base))


@pytest.mark.parametrize("held", [0, 1, 4, 16, 64, 1000])
def test_terms_that_a_narrow_sum_swallows_are_not_zeroed(held):
    assert figures_of(held, torch.bfloat16)["zeroed"] < 0.003


def test_zeros_show_through_a_sum():
    assert figures_of(100, lost_rows=16)["zeroed"] == pytest.approx(1 / 8, abs=0.002)


@pytest.mark.parametrize("scale", [1e-20, 1e15])
def test_kurtosis_does_not_depend_on_the_scale(scale):
    assert figures_of(scale=scale)["kurtosis"] == pytest.approx(3, abs=0.1)


def test_no_figure_is_read_on_the_host():
    """A tensor without values raises if it is."""
    assert figures_of(1, device="meta")["zeroed"].is_meta
