"""Puts a substitute in the place of a library's function."""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

from .imports import ImportWatcher

_watcher = ImportWatcher()


@dataclass
class Call:
    """A call that has not been made yet."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        """An argument, however it was given. None if it was not."""
        names = inspect.signature(self.function).parameters
        return (dict(zip(names, self.args, strict=False)) | self.kwargs).get(name)

    def make(self) -> Any:
        return self.function(*self.args, **self.kwargs)


def when_imported(module: str, callback: Callable[[Any], None]) -> None:
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    _watcher.when_imported(module, callback)


def substitute(target: str, instead: Callable[..., Any], *, in_subclasses: bool = False) -> None:
    """`target` is "module:function" or "module:Class.method", whenever the job imports it.

    `instead` is given the original before the call's arguments. What a release lacks is skipped.
    With `in_subclasses`, it also takes the place of the methods that override this one.
    """
    module, _, path = target.partition(":")
    when_imported(module, functools.partial(_substitute, path, instead, in_subclasses))


def _substitute(path: str, instead: Callable[..., Any], in_subclasses: bool, module: Any) -> None:
    holder, _, name = path.rpartition(".")
    owner = getattr(module, holder, None) if holder else module
    if owner is None or (original := getattr(owner, name, None)) is None:
        return
    setattr(owner, name, substituted := _substituted(original, instead))
    if not holder:
        rebind(name, original, substituted)
        return
    # A module may offer the method of one instance as its own function.
    if type(offered := vars(module).get(name)) is MethodType and offered.__func__ is original:
        rebind(name, offered, MethodType(substituted, offered.__self__))
    if in_subclasses and isinstance(owner, type):
        _follow_subclasses(owner, name, instead)


def _substituted(original: Any, instead: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def substituted(*args: Any, **kwargs: Any) -> Any:
        return instead(original, *args, **kwargs)

    return substituted


def _follow_subclasses(owner: Any, name: str, instead: Callable[..., Any]) -> None:
    earlier = vars(owner).get("__init_subclass__")

    def on_subclass(kind: Any, /, **options: Any) -> None:
        inherited = super(owner, kind).__init_subclass__
        (earlier.__get__(None, kind) if earlier else inherited)(**options)
        if inspect.isfunction(override := vars(kind).get(name)):
            setattr(kind, name, _substituted(override, instead))

    owner.__init_subclass__ = classmethod(on_subclass)


def rebind(name: str, original: object, replacement: object) -> None:
    """In every module that has imported a function by name."""
    for module in list(sys.modules.values()):
        names = object.__getattribute__(module, "__dict__") if _is_module(module) else {}
        if names.get(name) is original:
            names[name] = replacement


def _is_module(candidate: object) -> bool:
    # isinstance would wake a lazy module.
    return issubclass(type(candidate), type(sys))
