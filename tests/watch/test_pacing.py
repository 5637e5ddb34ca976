"""In which steps a watched job is looked at. The times are constructed."""

import pytest

from fp4audit.probe.watch.pacing import Pacing


def looks(cost_in_steps, every=200, steps=20_000):
    pacing, taken = Pacing(every), []
    for step in range(2, steps):
        if pacing.requires(step) or pacing.has_time_for(step) or step == 12:
            pacing.note_look(1 + cost_in_steps, 1)
            taken.append(step)
        else:
            pacing.note_step(1)
    return taken[1:]


@pytest.mark.parametrize(
    ("cost", "interval"), [(0.1, 25), (0.25, 50), (0.5, 100), (0.7, 200), (9, 200)]
)
def test_looks_are_as_many_as_one_percent_allows_and_never_fewer_than_asked(cost, interval):
    taken = looks(cost)

    assert taken[-1] - taken[-2] == interval
    assert set(range(201, 20_000, 200)) <= set(taken)


def test_further_looks_leave_room_for_what_the_steps_between_them_cost():
    between = 0.004  # the most that benchmarks/watch.py has measured on Megatron-LM
    for cost in (n / 100 for n in range(10, 120, 3)):
        assert len(looks(cost)) * cost / 20_000 + between < 0.01, cost


def test_a_short_job_pays_for_the_start_before_it_gets_further_looks():
    assert looks(0.1, steps=200) == []
    assert looks(0.1, steps=300) == [201, 226, 251, 276]


@pytest.mark.parametrize("every", [200, 90, 97])
def test_ranks_that_measure_other_costs_look_in_the_keenest_ones_steps(every):
    keen, *others = (set(looks(cost, every)) for cost in (0.1, 0.3, 0.6))

    assert all({step for step in own if step > 200} <= keen for own in others)
