"""The choice among a pass's calls, on constructed samples."""

import pytest

torch = pytest.importorskip("torch")

from fp4audit.probe.numerics.comparison import Result, Side  # noqa: E402
from fp4audit.probe.numerics.emulation import Scheme  # noqa: E402
from fp4audit.probe.numerics.of_te import SampledCall  # noqa: E402
from fp4audit.probe.numerics.samples import Slab  # noqa: E402
from fp4audit.probe.numerics.worst_calls import WorstCalls  # noqa: E402


def call_with(error):
    values = torch.eye(16)
    side = Side(Slab(torch.arange(16), values), values.max(), Scheme("e4m3"))
    return SampledCall(side, side, Result(values * (1 + error), torch.float32))


@pytest.mark.parametrize(("late", "judged"), [(0.5, 9), (0.01, 8)])
def test_a_late_call_is_screened_though_there_is_no_room_to_keep_it(late, judged):
    worst, errors = WorstCalls(0), [*[0.03] * 20, late]

    found = [each for error in errors for each in worst.offer("pass", call_with(error))]

    assert len(found) == judged
    assert max(float(each["error"]) for each in found) == pytest.approx(max(errors), rel=1e-3)
