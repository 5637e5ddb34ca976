"""The one way in which the probe changes a library, and undoes that. It needs no torch."""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType, ModuleType
from typing import Any, Protocol
from weakref import WeakSet

from .imports import when_imported

After = Callable[[Any], None]
# Observes a call: it is given the arguments, and what it returns is given the result.
Before = Callable[..., After | None]
FAILED = object()  # the result of a call that raised
# Gives what is to take a function's place.
Wrapping = Callable[[Any], Any]
# Compiled code guards on the functions that it traced, and would be compiled again without them.
traced_by_compiler: WeakSet[Any] = WeakSet()


class Patch(Protocol):
    def apply(self) -> None: ...
    def undo(self) -> None: ...


class Patches:
    """Changes that are applied and undone together, any number of times."""

    def __init__(self) -> None:
        self.is_applied = False
        self._patches: list[Patch] = []

    def add(self, patch: Patch) -> None:
        self._patches.append(patch)
        if self.is_applied:
            patch.apply()

    def apply(self) -> None:
        if not self.is_applied:
            self.is_applied = True
            for patch in self._patches:
                patch.apply()

    def undo(self) -> None:
        if self.is_applied:
            self.is_applied = False
            for patch in reversed(self._patches):
                patch.undo()

    def replace(self, owner: Any, name: str, wrap: Wrapping, *, everywhere: bool = False) -> None:
        """Wrap a function of a module or class; `everywhere`, also where modules imported it.

        The job may keep a wrapper past the undo, so that must then call straight through.
        """
        self.add(_Function(owner, name, wrap, everywhere))

    def replace_kernel(
        self, operator: Any, key: str, kernel: Any, *, with_keyset: bool = False
    ) -> None:
        """Register a kernel with torch's dispatcher."""
        self.add(_Kernel(operator, key, kernel, with_keyset))

    def hold(self, register: Callable[[], Any]) -> None:
        """Use a hook of torch's own. `register` returns its handle."""
        self.add(_Handle(register))


class _Function:
    def __init__(self, owner: Any, name: str, wrap: Wrapping, everywhere: bool) -> None:
        self._owner, self._name, self._wrap, self._everywhere = owner, name, wrap, everywhere
        self._original: Any = None
        self._wrapper: Any = None
        self._is_inherited = self._is_in_place = False
        self._holders: list[dict[str, Any]] = []
        self._modules_seen = 0

    def apply(self) -> None:
        if self._is_in_place:
            return
        # The same wrapper serves again, so that copies which the job took come back to life.
        if (found := inspect.getattr_static(self._owner, self._name)) is not self._original:
            is_bound = isinstance(found, classmethod | staticmethod)
            wrapper = type(found)(self._wrap(found.__func__)) if is_bound else self._wrap(found)
            self._original, self._wrapper = found, wrapper
        self._is_inherited = self._name not in vars(self._owner)
        self._exchange(self._original, self._wrapper)
        self._is_in_place = True

    def undo(self) -> None:
        is_wrapped_again = vars(self._owner).get(self._name) is not self._wrapper
        function = getattr(self._wrapper, "__func__", self._wrapper)
        if is_wrapped_again or function in traced_by_compiler:
            return
        self._exchange(self._wrapper, self._original)
        if self._is_inherited:
            delattr(self._owner, self._name)
        self._is_in_place = False

    def _exchange(self, old: Any, new: Any) -> None:
        setattr(self._owner, self._name, new)
        if not self._everywhere:
            return
        if self._modules_seen != len(sys.modules):
            self._modules_seen, self._holders = len(sys.modules), _holders(self._name)
        _rebind(self._holders, self._name, old, new)


class _Kernel:
    def __init__(self, operator: Any, key: str, kernel: Any, with_keyset: bool) -> None:
        self._torch = sys.modules["torch"]
        self._operator, self._key = operator, key
        self._registration = (operator.name(), key, kernel, with_keyset)
        # Its native half is used again and again: torch never frees a part of each library.
        self._library = self._torch.library.Library(operator.namespace, "IMPL")
        self._retired: Any = None

    def apply(self) -> None:
        self._library.m.impl(*self._registration)

    def undo(self) -> None:
        # Another thread may be on its way into the kernel, which must therefore stay in memory.
        if get_kernel := getattr(self._torch.library, "get_kernel", None):
            self._retired = get_kernel(self._operator, self._key)
        self._library.m.reset()


class _Handle:
    def __init__(self, register: Callable[[], Any]) -> None:
        self._register = register
        self._handle: Any = None

    def apply(self) -> None:
        self._handle = self._register()

    def undo(self) -> None:
        if self._handle is not None:
            self._handle.remove()


class GradientHook(_Handle):
    """Leaves no empty table of hooks behind, for which each backward pass would enter Python."""

    def __init__(self, leaf: Any, hook: Callable[[Any], Any]) -> None:
        super().__init__(functools.partial(leaf.register_hook, hook))
        self._leaf = leaf

    def undo(self) -> None:
        super().undo()
        if not self._leaf._backward_hooks:
            self._leaf._backward_hooks = None


def _holders(name: str) -> list[dict[str, Any]]:
    """The globals of each module that has this name."""
    return [own for own in _all_globals(tuple(sys.modules)) if name in own]


@functools.lru_cache(1)
def _all_globals(_module_names: tuple[str, ...]) -> list[dict[str, Any]]:
    """Listed once for the dozens of functions that a window replaces."""
    # Neither isinstance nor getattr, which would wake a lazy module.
    modules = (each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType))
    return [object.__getattribute__(each, "__dict__") for each in modules]


def _rebind(holders: list[dict[str, Any]], name: str, old: object, new: object) -> None:
    for names in holders:
        if names.get(name) is old:
            names[name] = new


# What changes the job on purpose, such as a skipped save. It stays for as long as the process.
lasting = Patches()
lasting.apply()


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


def substitute(target: str, instead: Callable[..., Any], *, in_subclasses: bool = False) -> None:
    """Replace "module:function" or "module:Class.method" for good, once the job imports it.

    `instead` is given the original before the call's arguments. What a release lacks is skipped.
    With `in_subclasses`, it also takes the place of the methods that override this one.
    """
    module, _, path = target.partition(":")
    when_imported(module, functools.partial(_substitute, path, instead, in_subclasses))


def _substitute(path: str, instead: Callable[..., Any], in_subclasses: bool, module: Any) -> None:
    holder, _, name = path.rpartition(".")
    owner = getattr(module, holder, None) if holder else module
    if owner is None or inspect.getattr_static(owner, name, None) is None:
        return
    original, wrap = getattr(owner, name), functools.partial(_substituted, instead)
    lasting.replace(owner, name, wrap, everywhere=not holder)
    # A module may offer the method of one instance as its own function.
    if type(offered := vars(module).get(name)) is MethodType and offered.__func__ is original:
        _rebind(_holders(name), name, offered, MethodType(getattr(owner, name), offered.__self__))
    if in_subclasses and isinstance(owner, type):
        _follow_subclasses(owner, name, wrap)


def _substituted(instead: Callable[..., Any], original: Any) -> Any:
    @functools.wraps(original)
    def substituted(*args: Any, **kwargs: Any) -> Any:
        return instead(original, *args, **kwargs)

    return substituted


def _follow_subclasses(owner: Any, name: str, wrap: Wrapping) -> None:
    earlier = vars(owner).get("__init_subclass__")

    def on_subclass(kind: Any, /, **options: Any) -> None:
        inherited = super(owner, kind).__init_subclass__
        (earlier.__get__(None, kind) if earlier else inherited)(**options)
        if inspect.isfunction(vars(kind).get(name)):
            lasting.replace(kind, name, wrap)

    owner.__init_subclass__ = classmethod(on_subclass)
