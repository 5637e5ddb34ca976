"""Tells the parts of the file system that are treated apart: system, caches, temporary folders."""

import os
import re
from collections.abc import Iterable, Mapping

from fp4audit.guard.orders import Orders

_SYSTEM = re.compile(r"/(proc|sys|dev(?!/shm/))(/|$)|.*/nvidia/nsight_systems(/|$)")
# Memory that is shared with processes outside the job: ranks that are not audited, or MPS.
_TRANSPORT = re.compile(r"/dev/shm/(nccl-|cuda\.shm\.|sm_segment\.|vader_segment\.|ucx_)")
_TEMPORARY = ("/tmp", "/var/tmp", "/dev/shm")


class Areas:
    """All paths are real ones."""

    def __init__(self, orders: Orders) -> None:
        self._unprotected = _prefixes(orders.unprotected)
        self._rules = orders.caches
        self._cache_name = re.compile(f"/({'|'.join(self._rules['names'])})/")
        self._caches: set[str] = set()
        self._named_caches: set[str] = set()
        self._temporary: set[str] = set()
        self._learnt: set[tuple[str | None, ...]] = set()
        self.learn(os.environ)

    def learn(self, environment: Mapping[str, str]) -> None:
        """Take note of the folders that a process's variables name. A wrapper may set its own."""
        rules = self._rules
        known = ("HOME", "TMPDIR", *rules["variables"], *rules["below"])
        if (values := tuple(map(environment.get, known))) in self._learnt:
            return
        self._learnt.add(values)
        folders = {"HOME": os.path.expanduser("~")}
        folders |= {name: value for name, value in zip(known, values, strict=True) if value}
        for name, default in rules["defaults"].items():
            folders.setdefault(name, default.format_map(folders))
        below = (f"{folders[name]}/{end}" for name, ends in rules["below"].items() for end in ends)
        self._caches.update(_prefixes(below))
        here = f"{os.getcwd()}/"
        named = _prefixes(filter(None, map(folders.get, rules["variables"])))
        self._named_caches.update(folder for folder in named if not here.startswith(folder))
        self._temporary.update(_prefixes([*_TEMPORARY, folders.get("TMPDIR", "/tmp")]))
        self._temporary.discard(here)

    def is_unprotected(self, path: str) -> bool:
        """Whether it is a device's, the profiler's or the probe's."""
        return bool(_SYSTEM.match(path)) or f"{path}/".startswith(self._unprotected)

    def is_in_cache(self, path: str) -> bool:
        inside = f"{path}/"
        if self._cache_name.search(inside) or inside.startswith(tuple(self._caches)):
            return True
        folders = (folder for folder in self._named_caches if inside.startswith(folder))
        return any(not re.search(self._rules["results"], path[len(f) - 1 :]) for f in folders)

    def leads_to_cache(self, path: str) -> bool:
        """Whether a known cache lies in this folder."""
        return any(cache.startswith(f"{path}/") for cache in self._caches | self._named_caches)

    def is_transport(self, path: str) -> bool:
        return bool(_TRANSPORT.match(path))

    def is_lock(self, path: str) -> bool:
        return bool(re.search(self._rules["locks"], path))

    def temporary_entries(self, path: str) -> list[str]:
        """The path as far as its first name in a temporary folder, for each that it lies in."""
        folders = (folder for folder in self._temporary if path.startswith(folder))
        return [folder + path.removeprefix(folder).partition("/")[0] for folder in folders]


def _prefixes(folders: Iterable[str]) -> tuple[str, ...]:
    return tuple(os.path.join(os.path.realpath(folder), "") for folder in folders)
