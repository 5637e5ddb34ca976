"""Skips a library's saves, and the loads that would read them back."""

import functools
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..events import SkippedSave
from ..patching import Call, substitute
from ..plan import Plan
from ..record import Record
from . import remote_files

# In the folder that a skipped save would have filled. It moves with that folder.
_MARK = "skipped-by-fp4audit"


@dataclass(frozen=True)
class Saver:
    """A library's way to save. Whether a call is skipped must not depend on the rank."""

    name: str  # as the report gives it
    targets: tuple[str, ...]  # as `substitute` takes them
    result: Callable[[Call], Any] = lambda _call: None  # what a skipped call gives its caller
    is_due: Callable[[Call], bool] = lambda _call: True  # false if the call would save nothing
    # True for a save that the job may read back, and that only local files would take.
    may_write: Callable[[Call], bool] = lambda _call: False
    # Of a fit. One that ends before the audit does saves, since scripts then load its best model.
    steps_to_go: Callable[[Call], Any] = lambda _call: None
    needs_peers: bool = False
    # For a saver that scripts call themselves: the folder of a call, to it or to a loader.
    folder: Callable[[Call], Any] = lambda _call: None
    loaders: tuple[str, ...] = ()  # they load in place, and return nothing


def skip(
    savers: Iterable[Saver], plan: Plan, record: Record, steps_left: Callable[[], int] = lambda: 0
) -> None:
    """Skip these savers. `steps_left` tells how many more steps the job gets at most."""

    def saving(saver: Saver, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(original, args, kwargs)
        if not saver.is_due(call):
            return call.make()
        to_go = _asked(saver.steps_to_go, call)
        ends_first = to_go is not None and 0 <= to_go <= steps_left()
        may_write = ends_first or _asked(saver.may_write, call)
        if plan.protected and (mark := mark_of(saver, call)):
            _set_mark(mark, is_skipped=not may_write)
        if may_write:
            return call.make()
        record.write(SkippedSave(saver.name))
        return saver.result(call)

    def loading(saver: Saver, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(original, args, kwargs)
        if not ((mark := mark_of(saver, call)) and mark.exists()):
            return call.make()
        record.note(f"The job loaded {saver.name}, which was skipped, so it kept its state.")
        return None

    def mark_of(saver: Saver, call: Call) -> Path | None:
        if not isinstance(folder := _asked(saver.folder, call), str | os.PathLike):
            return None
        if remote_files.is_remote(folder):
            return remote_files.copy_of(record.folder, str(folder)) / _MARK
        return Path(str(folder).rpartition("://")[2], _MARK)

    for saver in savers:
        for target in saver.targets:
            substitute(target, functools.partial(saving, saver), in_subclasses=True)
        for target in saver.loaders:
            substitute(target, functools.partial(loading, saver))


def _asked(question: Callable[[Call], Any], call: Call) -> Any:
    """None for a fork of the library whose arguments differ. Its save is then skipped."""
    with suppress(AttributeError, TypeError):
        return question(call)
    return None


def _set_mark(mark: Path, *, is_skipped: bool) -> None:
    with suppress(OSError):
        if is_skipped:
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
        elif mark.exists():
            mark.unlink()
