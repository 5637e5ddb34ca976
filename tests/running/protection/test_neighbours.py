"""Other nodes find the job's new files, and other jobs keep theirs."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from guarded import (
    PRECIOUS,
    TRAINS_ALONE,
    check_to_its_end,
    eventually,
    old,
    python,
    started,
    state,
)

pytestmark = pytest.mark.usefixtures("work")


def wait_for(name):
    return f"until [ -e {name} ]; do sleep 0.05; done\n"


def test_two_nodes_share_a_new_index():
    old("data/tokens")
    before = {name: contents for name, (_, _, contents) in state().items()}
    first = "mkdir data/cache; echo 0 >data/cache/part; mv data/cache/part data/cache/index\n"
    first += wait_for("data/cache/read") + 'echo "index:" $(cat data/cache/index)\n'
    second = wait_for("data/cache/index") + "echo 1 >>data/cache/index; touch data/cache/read\n"
    leave = wait_for("../leave")

    with started(first + leave) as node, started(second + leave) as peer:
        assert node.until("index:") == "index: 0 1\n"
        Path("../leave").touch()
        assert all("DONE" in each.communicate(timeout=60)[1].split() for each in (node, peer))

    assert {name: contents for name, (_, _, contents) in state().items()} == before


def test_another_jobs_files_stay():
    script = "mkdir out; echo ours >out/last.pt; echo ours >out/ours.pt; echo training\n"
    script += wait_for("../saved") + "echo ours >out/step-5000.pt; rm -r out campaign"

    with started(script) as check:
        check.until("training")
        for name in ("out/step-5000.pt", "out/draft", "campaign/step-5000/model"):
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(PRECIOUS)
        Path("out/draft").replace("out/last.pt")
        Path("../saved").touch()
        assert "DONE" in check.communicate(timeout=60)[1].split()

    files = {name: contents for name, (_, _, contents) in state().items() if contents is not False}
    kept = ("out/step-5000.pt", "out/last.pt", "campaign/step-5000/model")
    assert files == dict.fromkeys(kept, PRECIOUS.encode())


def test_another_job_does_not_take_up_the_log_of_our_database():
    with closing(sqlite3.connect("state.db")) as database:
        database.executescript("pragma journal_mode = wal; create table run as select 2000 as step")
    job = """
        import sqlite3, time
        (database := sqlite3.connect("state.db")).executescript("update run set step = 12")
        print("written")
        time.sleep(600)
    """

    with started(python(job)) as check, closing(sqlite3.connect("state.db")) as database:
        check.until("written")

        assert database.execute("select * from run").fetchall() == [(2000,)]


def test_each_turn_of_a_rehearsal_gets_the_launchers_lock():
    result = check_to_its_end("mkdir run.lock; echo locked", "--rehearse", "0,1/2")

    assert result.lines.count("locked") == 2
    assert state() == {}


@pytest.mark.parametrize(
    "then",
    ["true", "rm out/last.pt", "echo ours >out/last.pt", TRAINS_ALONE],
    ids=["ends", "rotates", "saves", "trains"],
)
def test_a_file_of_ours_that_another_job_has_saved_over_stays(then):
    script = "mkdir out; echo ours >out/last.pt; echo ours >out/ours.pt; echo training\n"

    with started(script + wait_for("../saved") + then) as check:
        check.until("training")
        assert eventually(lambda: all(mark.read_bytes() for mark in Path("out").glob(".*/*")))
        Path("out/last.pt").write_text(PRECIOUS)
        Path("../saved").touch()
        assert "DONE" in check.communicate(timeout=60)[1].split()

    assert list(state()) == ["out", "out/last.pt"]
    assert Path("out/last.pt").read_text() == PRECIOUS


def test_the_jobs_own_later_changes_are_not_taken_for_another_jobs():
    script = "for name in a b c d e; do echo ours >$name; done; exec 3>f; sleep 0.2\n"
    script += "echo more >>a; ln b twin; echo more >>twin; mv c g; echo more >>g; echo late >&3\n"

    check_to_its_end(script + python("import os; os.truncate('d', 1); os.utime('e', (1, 1))"))

    assert state() == {}


def test_files_that_are_made_anew_in_quick_succession_do_not_last():
    job = """
        import os
        for number in range(900):
            if os.path.exists(name := f"state-{number // 3}"):
                os.remove(name)
            with open(name, "w") as file:
                file.write("x" * number)
    """

    check_to_its_end(python(job))

    assert state() == {}
