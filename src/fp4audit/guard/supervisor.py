"""The process that runs a job under the filter, answers its calls, and outlasts all that it starts.

Its standard input is a pipe from fp4audit. If that closes, fp4audit is gone and the job is killed.
"""

import errno
import json
import os
import resource
import signal
import socket
import struct
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from fp4audit.guard import libc
from fp4audit.guard.call import Call
from fp4audit.guard.contents import Descriptor
from fp4audit.guard.handlers import Answer, Handlers
from fp4audit.guard.orders import CHANGES, EXIT_CODE, Orders, inherited_sockets
from fp4audit.guard.seccomp import Listener, install_filter
from fp4audit.guard.syscalls import SYSCALLS

_PR_SET_CHILD_SUBREAPER, _WNOTHREAD = 36, 0x20000000


def main(orders_text: str, *command: str) -> NoReturn:
    orders = Orders(*json.loads(orders_text))
    # Orphans stay our descendants: only then may we read their memory, and see the last one end.
    libc.call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    child, listener = _start(command)
    for each in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}:
        signal.signal(each, signal.SIG_IGN)  # a scheduler signals every process of a job
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    handlers = Handlers(orders)
    threading.Thread(target=_serve, args=(listener, handlers), daemon=True).start()
    threading.Thread(target=_kill_job_once_abandoned, daemon=True).start()
    with suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, _WNOTHREAD)
            if pid == child and not os.WIFSTOPPED(status):
                with suppress(OSError):
                    Path(orders.folder, EXIT_CODE).write_text(
                        str(os.waitstatus_to_exitcode(status))
                    )
    Path(orders.folder, CHANGES).write_text(json.dumps(handlers.changes()))
    os._exit(0)


def _start(command: tuple[str, ...]) -> tuple[int, Listener]:
    ours, theirs = socket.socketpair()
    if child := os.fork():
        theirs.close()
        _, descriptors, _, _ = socket.recv_fds(ours, 1, 1)
        if not descriptors:
            sys.exit(1)
        return child, Listener(descriptors[0])
    try:
        os.setsid()  # `kill 0` in the job must not reach us
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for number in {*map(int, os.listdir("/proc/self/fd"))} - {0, 1, 2, *inherited_sockets()}:
            with suppress(OSError):  # the listing's own
                os.set_inheritable(number, False)
        for each in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
            signal.signal(each, signal.SIG_DFL)
        step = "installing a seccomp filter"
        # Nobody answers a file call until this is sent, and `send_fds` may import a module.
        listener = struct.pack("i", install_filter())
        theirs.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, listener)])
        step = f"starting {command[0]}"
        os.execv(command[0], command)
    except OSError as error:
        os.write(2, f"{step} failed: {error.strerror}\n".encode())
    finally:
        os._exit(126)


def _serve(listener: Listener, handlers: Handlers) -> None:
    known = {
        syscall.number: (syscall, handlers.named(syscall.action))
        for syscall in SYSCALLS.values()
        if isinstance(syscall.action, str)
    }
    # Before Linux 5.19 a signal can interrupt a call that we have carried out. It comes again.
    undelivered: dict[int, tuple[list[int], Answer]] = {}
    while True:
        try:
            call_id, thread, *request = listener.receive()
        except OSError:
            time.sleep(0.001)  # its caller was killed, and may have been the last
            continue
        syscall, handler = known[request[0]]
        earlier, answer = undelivered.pop(thread, (None, None))
        try:
            if earlier != request:
                answer = handler(Call(listener, syscall, call_id, thread, request[1:]))
        except OSError as error:
            answer = -(error.errno or errno.EIO)
        except Exception:  # failing the call keeps the files safe
            traceback.print_exc()
            answer = -errno.EIO
        try:
            _deliver(listener, call_id, answer)
        except OSError:
            if answer is not None:
                undelivered[thread] = request, answer


def _deliver(listener: Listener, call_id: int, answer: Answer) -> None:
    if answer is None:
        return listener.let_through(call_id)
    if not isinstance(answer, Descriptor):
        return listener.answer(call_id, answer)
    try:
        result = listener.hand_over(call_id, *answer)
    except (FileNotFoundError, ProcessLookupError):
        raise
    except OSError:
        result = -errno.EMFILE
    listener.answer(call_id, result)
    return os.close(answer.own)


def _kill_job_once_abandoned() -> None:
    os.read(0, 1)
    while True:
        for status in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError, IndexError):
                if int(status.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                    os.kill(int(status.parent.name), signal.SIGKILL)
        time.sleep(0.01)
