"""The charts of constructed campaigns."""

from charted import HARMED, campaign, page_of

from fp4audit.verdict.finding import Finding, Where
from fp4audit.watch.chart import sections
from fp4audit.watch.series import Episode, Mark, Point, Stretch


def rows_of(section):
    return {row.label: {x.colour: x for x in row.lanes[0]} for row in section.chart.rows}


def test_a_large_campaign_stays_small_and_its_harmed_layer_has_a_row():
    series = campaign(blocks=250, looks=256, marks=15_000, is_noisy=True)

    zeroed = next(each for each in sections(*series) if "zeroed" in each.title)

    assert len(page_of(*series)) < 1_000_000
    assert len(zeroed.chart.rows) < 50
    assert rows_of(zeroed)[HARMED].keys() == {"heat0", "heat4", "warned"}


def test_one_bad_look_shows_among_many_in_its_place():
    points = [Point(n, n, {"zeroed": {"fc": 0.1 * (n == 3)}}) for n in (1, 2, 3, 4, 10**6)]

    _, zeroed = sections(points, [], [], [])

    assert rows_of(zeroed)["fc"]["heat4"].title == "fc: up to 10.0%, in step 3"


def test_no_look_one_look_and_a_step_that_came_twice():
    look = Point(5, 0, {"kurtosis": {"fc": 3.0}})

    assert sections([], [], [], []) == []
    assert "1 restart" in page_of([], [Mark(0, "restart")], [], [Stretch(9, 2, 60)])
    assert "fc: up to 3.0, in step 5" in page_of([look], [], [], [])
    assert "up to 4.0" in page_of([look, Point(5, 1, {"kurtosis": {"fc": 4.0}})], [], [], [])


def test_a_layer_without_gauges_shows_its_finding_but_not_a_note():
    episodes = [
        Episode(Finding(rule, "", Where((layer,)), severity=severity, step=1), None, 1)
        for rule, layer, severity in (("fell", "high", "error"), ("meant", "head", "note"))
    ]

    overview, errors = sections([Point(1, 0, {"error": {"low": 1.0}})], [], episodes, [])

    assert list(rows_of(overview)) == ["looks", "fell"]
    assert {layer: [*own] for layer, own in rows_of(errors).items()} == {
        "high": ["erring"],
        "low": ["heat0"],
    }
