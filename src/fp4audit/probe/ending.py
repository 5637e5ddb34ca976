"""Ends the job once the audit has what it needs, and records how a process ended by itself.

A process that is ended waits twice for `check`: before it unwinds, until saves under way are done,
and after its exit handlers, until its launchers are gone. So none of them sees it end.
"""

import atexit
import builtins
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from .adapter import Adapter
from .events import Finished, Uncaught
from .folders import ALONE_MARKER, LOADED_MARKER
from .other_ranks import World, world
from .patching import lasting
from .record import PEER_TIMEOUT_S, Record

# What a shell reports of a terminated process. A launcher that does see it must not take it for 0.
CUT_SHORT = 128 + signal.SIGTERM

_exit_now = os._exit
_exit_code: object = None  # as last given to sys.exit
_ended_pid: int | None = None
_held: tuple[int, Callable[[], None]] | None = None  # a pid, and what it has yet to write
_world: World | None = None  # kept, since the job may destroy its process group as it unwinds
_frameworks: Sequence[Adapter] = ()
_leaving = threading.RLock()  # the thread that takes it keeps it


def watch(record: Record, frameworks: Sequence[Adapter]) -> None:
    """Follow the ways in which this interpreter can exit."""
    global _frameworks
    _frameworks = frameworks

    def noting_exit_now(status: int) -> NoReturn:
        _leave(record, status)
        _exit_now(CUT_SHORT if has_ended() else status)

    lasting.replace(os, "_exit", lambda original: functools.wraps(original)(noting_exit_now))
    lasting.replace(sys, "exit", _noting_code)
    lasting.replace(builtins, "exit", _noting_code)
    atexit.register(lambda: _leave(record, _exit_code))  # the first, so it runs last
    # Shows `check` who has the probe: a fork keeps it open, and an exec does not.
    with suppress(OSError):
        os.open(record.folder / LOADED_MARKER, os.O_RDONLY)


def _noting_code(exit_: Callable[[Any], NoReturn]) -> Callable[..., NoReturn]:
    """Keep the exit code, which no exit handler is told."""

    @functools.wraps(exit_)
    def noting_exit(code: Any = None) -> NoReturn:
        global _exit_code
        if threading.current_thread() is threading.main_thread():
            _exit_code = code
        exit_(code)

    return noting_exit


def has_ended() -> bool:
    return _ended_pid == os.getpid()


def hold(flush: Callable[[], None]) -> None:
    """Treat any exit from now on as the probe's ending: the audit has what it needs."""
    global _held
    _held = os.getpid(), flush
    _note_store()


def end_job(record: Record) -> None:
    _finish(record)
    record.wait_for("may-unwind")
    thread = threading.current_thread()
    # It would end that thread alone. Autograd's own threads pass an exception on.
    if thread is not threading.main_thread() and not isinstance(thread, threading._DummyThread):
        end_at_once(record)
    for close in filter(None, (framework.closer() for framework in _frameworks)):
        atexit.register(close)
    raise SystemExit(CUT_SHORT)


def end_at_once(record: Record) -> None:
    """Exit without unwinding, as when the script swallowed the first ending and trained on."""
    _leave(record, CUT_SHORT)
    _exit_now(CUT_SHORT)


def _finish(record: Record) -> None:
    global _ended_pid
    _ended_pid = os.getpid()
    _note_store()
    if _held:
        with suppress(Exception):
            _held[1]()
    record.write(Finished())


def _note_store() -> None:
    global _world
    _world = world() or _world


def _leave(record: Record, code: object) -> None:
    if _held and _held[0] == os.getpid() and not has_ended():
        if failure := _failure(code):
            record.note(f"After its audited steps the job failed: {failure}")
        _finish(record)
    if has_ended():
        _leaving.acquire()
        _outlast_launchers(record)
        return
    if failure := _failure(code):
        record.write(Uncaught(failure))
    if record.has_announced("stepping"):
        record.announce("exited")


def _failure(code: object) -> str | None:
    error = getattr(sys, "last_value", None)
    with suppress(Exception):
        # pytest and debuggers leave one there too, but it has not come up through the whole stack.
        if error is not None and sys.last_traceback.tb_frame.f_back is None:  # type: ignore[union-attr]
            return f"{type(error).__name__}: {error}".strip().splitlines()[0]
        if code:
            return f"exit code {code}" if isinstance(code, int) else str(code)
    return None


def _outlast_launchers(record: Record) -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    with suppress(ValueError):  # off the main thread
        # torch.multiprocessing has a child interrupted as its parent dies.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    record.announce("unwound")
    with suppress(Exception):
        _meet_other_nodes(record)
    record.announce("waiting")
    if not record.wait_for("may-exit"):
        _exit_now(CUT_SHORT)


def _meet_other_nodes(record: Record) -> None:
    """Wait for all nodes and tasks: one holds the store, without which the others would fail."""
    if _world is None or record.is_rehearsal or (record.folder / ALONE_MARKER).exists():
        return
    if _world.meet("unwound", PEER_TIMEOUT_S):
        time.sleep(0.2 + _world.poll_s)  # until every rank has the store's answer
        record.announce("met-nodes")
