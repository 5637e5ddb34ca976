"""TensorBoard's events, read back from their files."""

import struct
import subprocess
import sys

import pytest

from fp4audit.watch.board import Board
from fp4audit.watch.series import Point


def point(step):
    return Point(step, 1000.0 + step, {"zeroed": {"a": 0.25, "b": 0.5}, "clipped": {}})


def events_in(path):
    from tensorboardX.proto.event_pb2 import Event

    data = path.read_bytes()
    while data:
        (size,) = struct.unpack_from("<Q", data)
        yield Event.FromString(data[12 : 12 + size])
        data = data[16 + size :]


def outline(path):
    return [(event.WhichOneof("what"), event.step) for event in events_in(path)]


def test_the_worst_layer_and_the_counts_are_on_disk_at_once(tmp_path):
    board = Board(tmp_path / "new")
    board.write(point(7), errors=1, warnings=2)

    (path,) = (tmp_path / "new").glob("events.out.tfevents.*")
    *_, event = events_in(path)
    board.close()

    assert (event.step, event.wall_time) == (7, 1007)
    assert {value.tag: value.simple_value for value in event.summary.value} == {
        "fp4audit/zeroed": 0.5,
        "fp4audit/errors": 1,
        "fp4audit/warnings": 2,
    }


def test_going_back_and_a_new_writer_each_mark_a_start(tmp_path):
    for steps in ([10, 20, 15], [12]):
        board = Board(tmp_path)
        for step in steps:
            board.write(point(step), 0, 0)
        board.close()

    first, second = (outline(path)[1:] for path in sorted(tmp_path.iterdir()))

    start, scalars = "session_log", "summary"
    assert first == [(start, 10), (scalars, 10), (scalars, 20), (start, 15), (scalars, 15)]
    assert second == [(start, 12), (scalars, 12)]


FILLS_ITS_DISK = """
import resource, sys
from pathlib import Path
from fp4audit.watch.board import Board
from fp4audit.watch.series import Point

assert "tensorboardX" not in sys.modules
board, (_, most) = Board(Path(sys.argv[1])), resource.getrlimit(resource.RLIMIT_FSIZE)
board.write(Point(1, 0, {}), 0, 0)
assert "torch" not in sys.modules
resource.setrlimit(resource.RLIMIT_FSIZE, (1, most))
try:
    board.write(Point(2, 0, {}), 0, 0)
except OSError:
    print("refused")
resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
board.write(Point(3, 0, {}), 0, 0)
"""


def test_a_write_that_fails_is_raised_and_the_next_has_a_new_file(tmp_path):
    command = [sys.executable, "-c", FILLS_ITS_DISK, tmp_path]

    done = subprocess.run(command, capture_output=True, text=True, timeout=60)

    assert (done.stdout, done.stderr) == ("refused\n", "")
    ends = [outline(path)[-1] for path in sorted(tmp_path.iterdir())]
    assert ends == [("summary", 1), ("summary", 3)]


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()

    with pytest.raises(NotADirectoryError):
        Board(tmp_path / "file" / "events").write(point(1), 0, 0)
