"""Which distances of a compiled result from its uncompiled twin are left unjudged. Constructed."""

import pytest

pytest.importorskip("torch")

from fp4audit.probe.numerics.compiled_layers import _is_too_sensitive


@pytest.mark.parametrize(
    ("error", "noise", "recipe", "is_unjudged"),
    [
        pytest.param(0.5, 0.3, 0.06, True, id="halved-where-rounding-could-hide-it"),
        pytest.param(0.3, 0.12, 0.06, True, id="beyond-the-draws-but-not-beyond-doubt"),
        pytest.param(0.9, 0.4, 0.06, True, id="routed"),
        pytest.param(0.5, 0.07, 0.06, False, id="halved-in-plain-sight"),
        pytest.param(1.0, 0.2, 0.06, False, id="doubled-beyond-doubt"),
        pytest.param(0.25, 0.3, 0.06, False, id="healthy-though-amplified"),
        pytest.param(0.4, 0.35, 0.18, False, id="healthy-in-four-bits"),
    ],
)
def test_only_what_cannot_be_told_from_a_fault(error, noise, recipe, is_unjudged):
    assert _is_too_sensitive(error, noise, recipe) == is_unjudged
