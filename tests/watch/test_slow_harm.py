"""The rules of slow harm, on constructed series."""

import random
from dataclasses import replace

import pytest
from support import recording

from fp4audit.policy.settings import Settings
from fp4audit.verdict.judge import judge
from fp4audit.watch.episodes import follow
from fp4audit.watch.series import Point
from fp4audit.watch.slow_harm import RULES


@pytest.fixture(scope="module")
def report():
    return judge(recording("numerics_current"), Settings(), ())


def series(gauge, values, layer="fc"):
    """None is a look that lacks the layer."""
    looks = ({"other": 0.0} | ({} if x is None else {layer: x}) for x in values)
    return [Point(10 * n, n, {gauge: look}) for n, look in enumerate(looks, 1)]


def findings(points, report):
    return [finding for rule in RULES for finding in rule.check(points, report)]


def course(points, report):
    return "".join("!" if findings(points[: n + 1], report) else "." for n in range(len(points)))


@pytest.mark.parametrize(
    ("gauge", "values", "expected"),
    [
        ("zeroed", [0, 0.016, 0, 0.031], "...."),
        ("zeroed", [0.1, 0.1], "!!"),
        ("zeroed", [0, 0.1, 0, 0.1, None, None, None, 0, 0, 0, 0.03], ".!!!!!!!!.."),
        ("flushed", [0.12, 0.22, 0.35, 0.21, 0.11], "....."),
        ("flushed", [0.22, 0.31, 0.42, 0.4], "...."),
        ("flushed", [0.6, 0.62], ".."),
        ("flushed", [0.1, 0.3, 0.5, 0.4, 0.4, 0.4, 0.4], "..!!!!!"),
        ("flushed", [0, 0.02, 0.08, 0.12], "...!"),
        ("clipped", [0, 0.001, 0.004, 0.008, 0, 0, 0], "...!!!."),
        ("kurtosis", [3, 300, 30_000], "..."),
    ],
)
def test_when_a_warning_is_raised_and_cleared(report, gauge, values, expected):
    assert course(series(gauge, values), report) == expected


def test_noise_about_the_limit_raises_it_once(report):
    draw = random.Random(0)
    points = series("flushed", [0.1] + [draw.gauss(0.44, 0.04) for _ in range(100)])

    assert set(course(points, report).lstrip(".")) == {"!"}


@pytest.mark.parametrize("first", [0.0, None])
@pytest.mark.parametrize("gauge", ["flushed", "clipped", "zeroed"])
def test_it_outlasts_any_thinning(report, gauge, first):
    start, *middle, latest = series(gauge, [first, 0, 0, 0, 0.2, 0.2, 0.2])

    for kept in range(2 ** len(middle)):
        points = [start, *(x for n, x in enumerate(middle) if kept >> n & 1), latest]
        assert [each.where.modules for each in findings(points, report)] == [("fc",)]


def test_a_finding_gives_its_figures_and_no_cause_without_evidence(report):
    (grown,) = findings(series("flushed", [0.01, 0.2, 0.12]), report)
    (zeroed,) = findings(series("zeroed", [0.1]), report)

    assert grown.evidence == (
        "fc: 20.0% in step 20, up from 1.0%; the limit is 14.0%, and step 30 had 12.0%",
    )
    assert (zeroed.rule, zeroed.where.passes, zeroed.cause) == (
        "zeroed-gradients",
        ("wgrad",),
        None,
    )


def test_it_clears_when_the_layer_is_moved_to_high_precision():
    audit = recording("numerics_current")
    layer = audit.numerics[0].module
    points = series("zeroed", [0.1, None], layer)
    assert findings(points, judge(audit, Settings(), ()))

    for gemm in audit.gemms:
        if (gemm.module, gemm.pass_) == (layer, "wgrad"):
            gemm.dispatched = "bf16"

    assert not findings(points, judge(audit, Settings(), ()))


def test_clipping_is_news_of_its_own_while_flushing_stands(report):
    flushed, clipped = series("flushed", [0, 0.2, 0.2, 0.2]), series("clipped", [0, 0, 0.1, 0.1])
    points = [replace(a, gauges=a.gauges | b.gauges) for a, b in zip(flushed, clipped, strict=True)]
    episodes, told = [], []

    for n, point in enumerate(points, 1):
        found = findings(points[:n], report)
        news = follow(episodes, found, point.step, lambda _: None, lambda _: None, lambda _: True)
        told += [(each.finding.step, each.finding.message) for each in news]

    assert told == [
        (20, "the share of flushed values has grown in 1 layer"),
        (30, "the share of clipped values has grown in 1 layer"),
    ]


def test_looks_without_gauges_are_quiet(report):
    assert not findings([Point(1, 0, {}), Point(2, 0, {"flushed": {}})], report)
