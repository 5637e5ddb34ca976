"""The figures that are kept of a look."""

import json
import math
from dataclasses import replace

import pytest
from support import ROOT, recording

import fp4audit
from fp4audit.watch.gauges import gauges


def test_a_real_nvfp4_run():
    audit = fp4audit.report(ROOT / "tests/data/blackwell/megatron_nvfp4.tar.xz").audit

    found = gauges(audit)

    # It has no scale for a whole tensor, and is older than the other two figures.
    assert found.keys() == {"error", "flushed"}
    assert found["error"].keys() == {row.module for row in audit.numerics}
    assert all(0.95 < ratio < 1.06 for ratio in found["error"].values())
    assert max(found["flushed"].values()) == 0.29


def test_the_worst_rank_and_pass_stands_for_a_layer():
    audit = recording("numerics_delayed")
    row = next(row for row in audit.numerics if row.pass_ == "wgrad")
    audit.numerics.insert(
        0, replace(row, rank=1, error=math.inf, right_clipped=0.123456, zeroed=0.5, kurtosis=9)
    )

    found = json.loads(json.dumps(gauges(audit), allow_nan=False))

    assert {name: layers[row.module] for name, layers in found.items()} == {
        "error": 1e6,
        "flushed": pytest.approx(0, abs=0.001),
        "clipped": 0.123,
        "zeroed": 0.5,
    }


def test_a_look_without_numbers_has_no_gauges():
    assert gauges(recording("bf16_nothing_requested")) == {}
