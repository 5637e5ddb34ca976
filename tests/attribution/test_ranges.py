import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4audit.attribution.ranges import innermost, parents
from fp4audit.readers.trace import ABSENT, Ranges


def find(spans, points, wanted=None):
    """`innermost` for (thread, start, end) spans and (thread, time) points."""
    thread, start, end = np.array(spans, dtype=np.int64).reshape(-1, 3).T
    ranges = Ranges(np.zeros_like(thread), np.zeros_like(thread), thread, start, end)
    mask = np.array([True] * len(spans) if wanted is None else wanted, dtype=bool)
    return innermost(ranges, mask, *np.array(points, dtype=np.int64).reshape(-1, 2).T).tolist()


def naive(spans, wanted, thread, time):
    around = [
        (start, -end, index)
        for index, (span_thread, start, end) in enumerate(spans)
        if wanted[index] and span_thread == thread != ABSENT and start <= time < end
    ]
    return max(around)[-1] if around else ABSENT


def test_nested_ranges():
    spans = [(1, 0, 100), (1, 10, 50), (1, 20, 30)]
    times = [-5, 5, 15, 25, 40, 60, 200]
    assert find(spans, [(1, time) for time in times]) == [ABSENT, 0, 1, 2, 1, 0, ABSENT]


def test_of_crossing_ranges_the_later_wins():
    assert find([(1, 0, 20), (1, 10, 30)], [(1, 5), (1, 15), (1, 25)]) == [0, 1, 1]


def test_a_range_holds_its_start_but_not_its_end():
    assert find([(1, 10, 20), (1, 15, 15)], [(1, 10), (1, 15), (1, 20)]) == [0, 0, ABSENT]


def test_other_threads_and_unwanted_ranges_do_not_count():
    spans = [(1, 0, 100), (1, 10, 50), (2, 20, 30)]
    points = [(1, 25), (2, 40), (3, 25), (ABSENT, ABSENT)]
    assert find(spans, points, [True, False, True]) == [0, ABSENT, ABSENT, ABSENT]


def test_a_point_after_many_siblings_finds_their_parent():
    siblings = [(1, start, start + 1) for start in range(2, 200_000, 2)]
    assert find([(1, 0, 10**6), *siblings], [(1, 199_999), (1, 4)]) == [0, 2]


THREADS = st.sampled_from([ABSENT, 7, 1 << 48])
TIMES = st.integers(-5, 40)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.lists(st.tuples(THREADS, TIMES, st.integers(0, 30), st.booleans()), max_size=60),
    st.lists(st.tuples(THREADS, TIMES), max_size=30),
)
def test_agrees_with_a_naive_search(rows, points):
    spans = [(thread, start, start + length) for thread, start, length, _ in rows]
    wanted = [row[-1] for row in rows]
    assert find(spans, points, wanted) == [naive(spans, wanted, *point) for point in points]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.tuples(THREADS, TIMES, st.integers(0, 30), st.booleans()), max_size=40))
def test_parents_agree_with_a_naive_search(rows):
    thread, start, length, wanted = np.array(rows, dtype=np.int64).reshape(-1, 4).T
    end = start + length
    order = [(start[index], -end[index], index) for index in range(len(rows))]

    def naive_parent(child):
        around = [
            order[index]
            for index in np.flatnonzero(wanted & (thread == thread[child]) & (end >= end[child]))
            if order[index] < order[child]
        ]
        return max(around)[-1] if around and wanted[child] else ABSENT

    found = parents(Ranges(thread, thread, thread, start, end), wanted.astype(bool))
    assert found.tolist() == [naive_parent(child) for child in range(len(rows))]
