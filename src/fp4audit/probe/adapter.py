"""What a framework declares to the probe. The words of its advice are in rules/frameworks/."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from typing import Any, NamedTuple

from .events import Layer
from .protection.skipping import Saver
from .record import Record


class Hook(NamedTuple):
    """`attach` is given the probe and each of these modules, once the job has imported it."""

    modules: Sequence[str]  # where the framework's releases keep it
    attach: Callable[[Any, Any], None]
    reads: str | None = None  # what no verdict can do without, if it is that


@dataclass(frozen=True)
class Adapter:
    packages: tuple[str, ...]
    hooks: Sequence[Hook] = ()
    # A training loop's own checkpoint is skipped with its rotation and uploads.
    savers: Sequence[Saver] = ()
    # Its evaluations, as `substitute` takes them, if they end without a call of `Module.train`.
    evaluators: Sequence[str] = ()
    do_without_peers: Callable[[Record], None] = lambda _record: None  # in a rehearsal
    # Finds the framework's own clean-up on the stack, where SystemExit would skip it.
    closer: Callable[[], Callable[[], None] | None] = lambda: None
    is_edited: bool = False  # people train from a clone of it, so its lines count as theirs
    # How to do without its "graphs", or without a transport in rehearsal/refusals.py.
    ways_out: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_loaded(self) -> bool:
        return any(package in sys.modules for package in self.packages)

    def blind_spots(self) -> Iterator[str]:
        """What cannot be read, since the installed release keeps it in none of the known places."""
        for hook in self.hooks if self.is_loaded else ():
            if hook.reads and not any(map(exists, hook.modules)):
                yield (
                    f"cannot read {hook.reads}: this release of {self.packages[0]} has no "
                    f"{hook.modules[0]}; upgrade fp4audit, or use an earlier release"
                )


def way_out(frameworks: Sequence[Adapter], topic: str) -> str | None:
    """In a loaded framework's words. One that drives another is named after it, and so is last."""
    ways = (each.ways_out.get(topic) for each in reversed(frameworks) if each.is_loaded)
    return next(filter(None, ways), None)


def exists(module: str) -> bool:
    """Whether a module of a loaded package could be imported, without importing anything."""
    package, *parts = module.split(".")
    path = getattr(sys.modules.get(package), "__path__", None)
    for part in parts:
        if not (spec := path and PathFinder.find_spec(part, list(path))):
            return module in sys.modules
        path = spec.submodule_search_locations
    return True


def leave_out_misaligned(framework: str, layer: Layer, placement: Any, multiple: int = 16) -> None:
    """Declare in BF16 what every framework that converts a model leaves out by itself."""
    module = placement.chain[-1]
    is_plain = isinstance(module, sys.modules["torch"].nn.Linear) and not layer.converted
    if is_plain and (module.in_features % multiple or module.out_features % multiple):
        layer.declared = "bf16"
        layer.declared_by = f"{framework}, as a size is no multiple of {multiple}"
