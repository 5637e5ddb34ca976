"""Puts a substitute in the place of a function that takes a path."""

import os
import pathlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..writes import AsBuiltin


class _Thread(threading.local):
    is_inside = False  # the overlay, whose own calls reach the real files


_thread = _Thread()


@contextmanager
def inside() -> Iterator[None]:
    earlier, _thread.is_inside = _thread.is_inside, True
    try:
        yield
    finally:
        _thread.is_inside = earlier


def replace(
    home: Any, name: str, instead: Callable[..., Any], unless: Callable[[], bool] = lambda: False
) -> None:
    original = getattr(home, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        if _thread.is_inside or unless():
            return original(*args, **kwargs)
        if name in ("listdir", "scandir") and not (args or kwargs):
            args = (os.curdir,)
        first = args[0] if args else kwargs.get("file", kwargs.get("path", kwargs.get("src")))
        is_relative = any(key.endswith("dir_fd") and kwargs[key] is not None for key in kwargs)
        if is_relative or not isinstance(first, str | bytes | os.PathLike):
            return original(*args, **kwargs)
        with inside():
            return instead(original, *args, **kwargs)

    replacement = AsBuiltin(home, original, call)
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        supported.update([replacement] if original in supported else [])
    setattr(home, name, replacement)
    if vars(script := sys.modules["__main__"]).get(name) is original:
        setattr(script, name, replacement)
    accessor = getattr(pathlib, "_NormalAccessor", None)  # Python 3.10
    if hasattr(accessor, name) and (home, name) != (os, "open"):
        setattr(accessor, name, replacement)
