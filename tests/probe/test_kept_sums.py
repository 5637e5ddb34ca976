"""A gradient between backward passes. Constructed: the meta device stands for a GPU."""

import pytest

torch = pytest.importorskip("torch")

from torch._subclasses import FakeTensorMode  # noqa: E402

from fp4audit.probe.numerics.accounts import Account  # noqa: E402
from fp4audit.probe.numerics.kept_sums import KeptSum  # noqa: E402
from fp4audit.probe.numerics.samples import spread  # noqa: E402


def test_the_figures_of_an_offloaded_gradient_lie_with_the_layers_others():
    shard = torch.nn.Parameter(torch.ones(8, 8))
    kept = KeptSum(shard, torch.device("meta"))

    for is_first in (True, False):
        kept.begin_pass(is_first)
        shard.sum().backward()
        kept.end_pass()

    assert {each.device.type for each in kept.figures().values()} == {"meta"}


def test_an_account_reads_a_gradient_that_lies_on_the_host():
    """Fake tensors refuse to mix devices, as real ones do."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        account = Account((256, 192), torch.device("meta"))
        gradient = torch.ones(256, 192, dtype=torch.bfloat16)

        account.begin_pass(gradient)
        account.arrive(gradient)
        figures = account.figures(gradient)
    spread.cache_clear()

    assert {each.device.type for each in figures.values()} == {"meta"}
