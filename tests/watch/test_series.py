"""How looks add up to one verdict. The campaigns are constructed from real looks."""

import json
import shutil

import jsonschema
import pytest
from constructed_looks import STORED, Job, stored_looks
from support import ROOT, fp4audit, real
from watching import course, looked_at, marks, report

import fp4audit as package
from fp4audit.policy.settings import Settings
from fp4audit.probe.events import Problem, Update
from fp4audit.probe.folders import PULSE
from fp4audit.watch.campaign import Campaign
from fp4audit.watch.folder import FORMAT_VERSION, Manifest
from fp4audit.watch.inbox import batches
from fp4audit.watch.judging import Judge
from fp4audit.watch.lead import Lead

FALLBACK = ("precision-fallback", ["layers.1"])


@pytest.fixture(scope="module")
def looks(tmp_path_factory):
    return stored_looks(tmp_path_factory.mktemp("stored"))


@pytest.fixture
def healthy(looks):
    return looks[0]


@pytest.fixture
def faulty(looks):
    return looks[1]


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(STORED, tmp_path)
    return tmp_path / "watch"


def unwatched(result):
    return [tuple(each.values())[:3] for each in result.json["campaign"]["unwatched"]]


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_folder_opens_whole_and_stays_as_it_is(tmp_path, version):
    shutil.unpack_archive(STORED.with_name(f"v{version}.watch.tar.xz"), tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    result = report(tmp_path)

    assert course(result) == [("wrong-result", ["layers.2"], 12, 21, 31), (*FALLBACK, 41, 51, 61)]
    assert (result.code, looked_at(result)) == (1, [11, 12, 21, 31, 41, 51, 61])
    assert (marks(result, "save"), result.json["campaign"]["late_looks"]) == ([21, 41, 61], 2)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before
    schema = (ROOT / "src" / "fp4audit" / "render" / "report.schema.json").read_text()
    jsonschema.validate(result.json, json.loads(schema))


@pytest.mark.parametrize("name", ["text", "markdown", "html", "sarif", "junit"])
def test_every_format_dates_a_finding(stored, name):
    result = fp4audit("report", "--format", name, stored)

    assert (result.code, "step 51, not in step 41, gone in step 61" in result.text) == (1, True)


def test_python_judges_a_folder(stored):
    result = package.report(stored)

    assert (result.verdict, [each.step for each in result.findings[:2]]) == ("fail", [21, 51])
    assert "as of step 65" in str(result)


def test_a_waiver_that_is_written_later_applies(stored):
    (stored.parent / "fp4audit.toml").write_text(
        '[[allow]]\nmodules = ["layers.*"]\nreason = "x"\n'
    )

    result = report(stored.parent)

    assert (result.code, [each["waived"] for each in result.json["findings"]].count(True)) == (0, 2)


def test_looks_are_judged_by_the_settings_of_watch_on_any_machine(tmp_path, faulty):
    config = {"precision": [{"modules": ["layers.1"], "expect": "fp32"}]}
    Job(tmp_path / "watch", config=config, config_name="far.toml").look(faulty, 11)

    assert report(tmp_path).code == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--expect", "nvfp4"], "--expect does not apply"),
        (["--save", "one.fp4audit"], "--save does not apply"),
        ([real("clean_current")], "give it by itself"),
    ],
)
def test_what_cannot_apply_to_a_campaign_is_refused(stored, arguments, cause):
    result = report(stored.parent, *arguments)

    assert (result.code, cause in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("campaign.msgpack.gz", b"\x1f\x8b\x08", "campaign.msgpack.gz: cannot be read"),
        ("fp4audit-watch.json", b"[]", "fp4audit-watch.json: cannot be read"),
        ("fp4audit-watch.json", b'{"format": 99}', "Upgrade fp4audit"),
    ],
)
def test_a_damaged_or_newer_folder(stored, name, contents, cause):
    (stored / name).write_bytes(contents)

    result = report(stored.parent)

    assert (result.code, cause in result.stderr) == (2, True)


def test_one_look_alone_is_no_verdict(stored):
    result = fp4audit("report", "--format", "json", stored / "latest.fp4audit")

    assert (result.code, "only one look" in result.gaps) == (3, True)


def test_a_damaged_look_is_unwatched_time(tmp_path, healthy):
    (job := Job(tmp_path / "watch", every=100)).look(healthy, 12, 101, 201, 301)
    next(job.folder.inbox.glob("*-step201-*")).write_bytes(b"\x1f\x8b")

    result = report(tmp_path)

    assert (result.code, unwatched(result)) == (3, [(101, 301, 200)])
    assert "Steps 102 to 300 went unwatched, for 3 min" in result.gaps


def test_the_verdict_is_as_of_the_last_judged_look(tmp_path, healthy):
    (job := Job(tmp_path / "watch", every=100, ranks=70)).look(healthy, 12)
    judging = Judge(Campaign(), None, Settings())
    judging.take(*batches(job.folder.inbox))
    job.folder.save(judging.campaign, judging.latest)
    job.look(healthy, 101)
    (job.folder.path / PULSE).write_text(job.head(healthy[0], 105).encode())

    watcher = Lead(job.folder.path)
    behind = str(package.report(job.folder.path))
    watcher.leave()

    assert "as of step 12" in behind
    assert "1 that the watcher has yet to judge" in behind
    assert "as of step 101" in str(package.report(job.folder.path))


def test_many_unwatched_stretches_take_few_lines(tmp_path, healthy):
    Job(tmp_path / "watch").look(healthy, *range(11, 1000, 100))

    result = report(tmp_path)

    assert (len(result.json["gaps"]), len(unwatched(result))) == (4, 9)
    assert "594 earlier steps went unwatched too, for 10 min" in result.gaps


def test_a_look_that_leaves_doubt_neither_clears_nor_vouches(tmp_path, healthy, faulty):
    (job := Job(tmp_path / "watch", every=100)).look(faulty, 12)
    job.look([*healthy, Problem("a hook failed")], 101)
    job.look(healthy, 201)

    result = report(tmp_path)

    assert (course(result), unwatched(result)) == ([(*FALLBACK, None, 12, 201)], [(12, 201, 189)])
    assert "a hook failed" in result.gaps


def test_a_doubt_that_the_next_look_settles_in_time_is_none(tmp_path, healthy):
    (job := Job(tmp_path / "watch", every=100)).look([*healthy, Problem("a hook failed")], 12)
    waiting = report(tmp_path)
    job.look(healthy, 101)

    assert (waiting.code, report(tmp_path).code) == (3, 0)


def test_a_rank_that_never_looks_or_stops_looking(tmp_path, healthy):
    (job := Job(tmp_path / "watch", every=100, ranks=3)).look(healthy, 12, ranks=[0, 1])
    never = report(tmp_path)
    job.look(healthy, 101)
    job.look(healthy, 150, ranks=[0])
    all_ranks = report(tmp_path)
    job.look(healthy, 201, 301, ranks=[0, 2])
    stopped = report(tmp_path)

    assert (never.code, all_ranks.code, stopped.code) == (3, 0, 3)
    assert "No look has come from rank 2" in never.gaps
    assert "Steps 102 to 300 went unwatched, for 3 min. No look came from rank 1." in stopped.gaps


def test_one_ranks_look_settles_no_doubt_of_another(tmp_path, healthy):
    (job := Job(tmp_path / "watch", ranks=2)).look([*healthy, Problem("a hook failed")], 11)
    job.look(healthy, 12, ranks=[0])

    assert (report(tmp_path).code, len(report(tmp_path).json["ranks"])) == (3, 2)


def test_a_stage_with_only_the_head_may_look_alone(tmp_path, healthy):
    head = [e for e in healthy if getattr(e, "layer", 3) == 3]
    (job := Job(tmp_path / "watch", ranks=2)).look(healthy, 11)
    job.look(head, 12, 20, ranks=[1])
    job.look(healthy, 21, ranks=[0])
    job.look(healthy, 31, ranks=[0])

    assert report(tmp_path).code == 0


def test_a_launch_that_shows_no_step_inherits_no_pass(tmp_path, healthy):
    (job := Job(tmp_path / "watch")).look(healthy, 11)
    job.folder.prepare(Manifest("python other.py", launched=job.time + 60))

    result = report(tmp_path)

    assert (result.code, "since the latest launch" in result.gaps) == (3, True)


def test_only_the_ranks_that_were_named_are_awaited(tmp_path, healthy):
    Job(tmp_path / "watch", ranks=8, flags={"ranks": "0-1"}).look(healthy, 11, 21, ranks=[0, 1])

    assert report(tmp_path).code == 0


def test_another_ranks_look_clears_nothing(tmp_path, healthy, faulty):
    (job := Job(tmp_path / "watch", ranks=2)).look(healthy, 11)
    job.look(faulty, 15, ranks=[1])
    job.look(healthy, 16, ranks=[0])

    assert course(report(tmp_path)) == [(*FALLBACK, 11, 15, None)]


def test_a_finding_that_comes_and_goes_is_told_less_and_less(tmp_path, healthy, faulty):
    job = Job(tmp_path / "watch")
    for step in range(11, 200, 20):
        job.look(faulty, step)
        job.look(healthy, step + 10)

    assert course(report(tmp_path)) == [(*FALLBACK, 21, 31, None), (*FALLBACK, None, 11, 21)]


@pytest.mark.parametrize(("resumed", "code"), [(22, 0), (23, 1)])
def test_going_back_to_before_a_fault_undoes_it(tmp_path, healthy, faulty, resumed, code):
    """It began somewhere in steps 22 to 31."""
    (job := Job(tmp_path / "watch")).look(healthy, 11, 21)
    job.look(faulty, 31, 41)
    job.restart(resumed)
    job.look(healthy, resumed + 1, 31)

    result = report(tmp_path)

    assert (result.code, looked_at(result)) == (code, [11, 21, resumed + 1, 31])
    assert ("undone" in result.findings(FALLBACK[0])[0]["message"]) == (code == 0)


def test_a_launch_without_watch_is_unwatched_time(tmp_path, healthy):
    (job := Job(tmp_path / "watch")).restart(5001)
    job.look(healthy, 5002, 5011)
    attached_late = report(tmp_path)
    job.restart(9001)
    job.look(healthy, 9002)

    assert (attached_late.code, unwatched(report(tmp_path))) == (0, [(5011, 9000, 100)])


def test_steps_that_were_only_counted_on_are_never_taken_as_undone(tmp_path, healthy, faulty):
    """A job starts afresh twice, and then resumes at its own step 32, after the fault."""
    (job := Job(tmp_path / "watch")).look(healthy, 11, 21, is_own_step=False)
    job.restart(1)
    job.look(healthy, 11, is_own_step=False)
    job.look(faulty, 21, is_own_step=False)
    job.restart(32)
    job.look(healthy, 33)

    assert report(tmp_path).code == 1


@pytest.mark.parametrize(("step", "is_unjudged"), [(14, False), (24, True)])
def test_weights_that_were_compared_just_before_count_as_judged(
    healthy, tmp_path, step, is_unjudged
):
    job = Job(tmp_path / "watch")
    job.look(healthy, 12)
    job.look([each for each in healthy if not isinstance(each, Update)], step)

    assert ("weights-not-updated" in report(tmp_path).json["unjudged"]) == is_unjudged
