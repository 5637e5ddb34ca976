"""The choice among a pass's calls, on constructed samples."""

import pytest

torch = pytest.importorskip("torch")

from fp4audit.probe.numerics.comparison import Result, Side  # noqa: E402
from fp4audit.probe.numerics.emulation import RECIPES, Scheme  # noqa: E402
from fp4audit.probe.numerics.sampled_call import SampledCall  # noqa: E402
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


def test_the_worst_call_of_each_pass_is_kept_though_its_tensors_are_used_again():
    worst, errors = WorstCalls(1e6), {"first": [0.5, 0.1], "middle": [0.1, 0.3, 0.2], "only": [0.4]}

    for key, own in errors.items():
        for call in map(call_with, own):
            assert worst.offer(key, call) == []
            call.result.values.zero_()

    found = {key: figures["error"] for key, figures in worst.figures()}
    assert found == pytest.approx({key: max(own) for key, own in errors.items()})


def unlike_call(number, schemes, has_scales, base_shape):
    """Each has its own range, scales, padding, repeated rows and zeroed channels."""
    sides = []
    for scheme in schemes:
        values = torch.randn(32, 200) * torch.logspace(-2 * number, 0, 32)[:, None] * 30.0**number
        values[:number], values[8 : 8 + number] = 0, values[7].clone()
        amax = values.abs().max() * (1 + number)
        scale = (amax / 448 / 3**number).reshape(1) if has_scales else None
        sides.append(Side(Slab(None, values.bfloat16()), amax, scheme, scale))
    product = sides[0].emulated() @ sides[1].emulated().T
    product[:, 20 : 20 + number] = 0
    base = torch.randn(base_shape) if base_shape else 0.0
    written = Result((base + 2 * product).bfloat16().float(), torch.bfloat16, base, 2.0)
    return SampledCall(*sides, written, may_drift=has_scales)


@pytest.mark.parametrize("room", [2.2e5, 1e9])
@pytest.mark.parametrize(
    ("schemes", "has_scales", "base_shape"),
    [
        (RECIPES["fp8"]["dgrad"], True, None),
        (RECIPES["fp8"]["fprop"], True, (32,)),
        (RECIPES["mxfp8"]["wgrad"], False, (32, 32)),
        (RECIPES["nvfp4"]["dgrad"], False, None),
        (RECIPES["nvfp4"]["wgrad"], False, (32, 32)),
    ],
)
def test_calls_that_are_judged_together_get_their_own_figures(
    schemes, has_scales, base_shape, room
):
    torch.manual_seed(0)
    calls = {n: unlike_call(n, schemes, has_scales, base_shape) for n in range(5)}
    worst = WorstCalls(room)

    for key, call in calls.items():
        worst.offer(key, call)
    together = dict(worst.figures())

    assert together.keys() == calls.keys()
    for key, call in calls.items():
        alone = {name: float(value) for name, value in call.figures().items()}
        assert together[key] == pytest.approx(alone, rel=1e-3)
