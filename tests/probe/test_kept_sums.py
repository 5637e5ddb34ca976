"""A gradient between backward passes. Constructed: the meta device stands for a GPU."""

import pytest

torch = pytest.importorskip("torch")

from fp4audit.probe.numerics.kept_sums import KeptSum  # noqa: E402


def test_the_figures_of_an_offloaded_gradient_lie_with_the_layers_others():
    shard = torch.nn.Parameter(torch.ones(8, 8))
    kept = KeptSum(shard, torch.device("meta"))

    for is_first in (True, False):
        kept.begin_pass(is_first)
        shard.sum().backward()
        kept.end_pass()

    assert {each.device.type for each in kept.figures(None).values()} == {"meta"}
