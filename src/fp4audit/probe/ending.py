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
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn

from .events import LOADED_MARKER, Uncaught
from .record import PEER_TIMEOUT_S, Record

# What a shell reports of a terminated process. A launcher that does see it must not take it for 0.
CUT_SHORT = 128 + signal.SIGTERM

_exit_now = os._exit
_exit_code: object = None  # as last given to sys.exit
_ended_pid: int | None = None
_store_of_nodes: Any = None


def watch(record: Record) -> None:
    """Called as each interpreter of the job starts."""

    @functools.wraps(_exit_now)
    def noting_exit_now(status: int) -> NoReturn:
        _leave(record, status)
        _exit_now(CUT_SHORT if _ended_pid == os.getpid() else status)

    sys.exit, os._exit = _noting_code(sys.exit), noting_exit_now
    builtins.exit = _noting_code(builtins.exit)  # type: ignore[assignment]
    atexit.register(lambda: _leave(record, _exit_code))  # the first, so it runs last
    # Shows `check` who has the probe: a fork keeps it open, and an exec does not.
    with suppress(OSError):
        os.open(record.folder / LOADED_MARKER, os.O_RDONLY)


def _noting_code(exit_: Callable[[Any], NoReturn]) -> Callable[..., NoReturn]:
    """No exit handler is told the exit code."""

    @functools.wraps(exit_)
    def noting_exit(code: Any = None) -> NoReturn:
        global _exit_code
        if threading.current_thread() is threading.main_thread():
            _exit_code = code
        exit_(code)

    return noting_exit


def end_job(record: Record) -> None:
    global _ended_pid, _store_of_nodes
    _ended_pid = os.getpid()
    record.wait_for("may-unwind")
    with suppress(Exception):
        if int(os.environ.get("GROUP_WORLD_SIZE", 1)) > 1:
            _store_of_nodes = sys.modules["torch"].distributed.distributed_c10d._get_default_store()
    thread = threading.current_thread()
    # It would end that thread alone. Autograd's own threads pass an exception on.
    if thread is not threading.main_thread() and not isinstance(thread, threading._DummyThread):
        end_at_once(record)
    if close := _torchtitan_close():
        atexit.register(close)
    raise SystemExit(CUT_SHORT)


def end_at_once(record: Record) -> None:
    """The script swallowed the first ending and trained on."""
    _leave(record, CUT_SHORT)
    _exit_now(CUT_SHORT)


def _torchtitan_close() -> Callable[[], None] | None:
    """torchtitan closes its trainer after an Exception, which SystemExit is not."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_name == "train":
            trainer = frame.f_locals.get("self")
            if any(kind.__module__.startswith("torchtitan.") for kind in type(trainer).__mro__):
                return getattr(trainer, "close", None)
    return None


def _leave(record: Record, code: object) -> None:
    if _ended_pid == os.getpid():
        _outlast_launchers(record)
        return
    error = getattr(sys, "last_value", None)
    with suppress(Exception):
        # pytest and debuggers leave one there too, but it has not come up through the whole stack.
        if error is not None and sys.last_traceback.tb_frame.f_back is None:  # type: ignore[union-attr]
            record.write(Uncaught(f"{type(error).__name__}: {error}".strip().splitlines()[0]))
        elif code:
            record.write(Uncaught(f"exit code {code}" if isinstance(code, int) else str(code)))
    if record.has_announced("stepping"):
        record.announce("exited")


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
    """One node's torchrun holds the store, and without it the others would end their ranks."""
    if (store := _store_of_nodes) is None:
        return
    if store.add("fp4audit/unwound", 1) == int(os.environ["WORLD_SIZE"]):
        store.set("fp4audit/all-unwound", "")
    store.wait(["fp4audit/all-unwound"], timedelta(seconds=PEER_TIMEOUT_S))
    time.sleep(0.2)  # until every rank has the store's answer
    record.announce("met-nodes")
