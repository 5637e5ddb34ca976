"""Finds the files that changed while the job ran, by looking before and after it."""

import os
import re
import stat
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from fp4audit.capture.command import named_paths
from fp4audit.capture.redaction import without_paths
from fp4audit.capture.run_folder import DELETED, REPLACED, WRITTEN

_LOOK_S = 2
_MOST_FILES = 5000
_NOT_THE_JOBS = re.compile(
    r"(^|/)(__pycache__|\.(git|cache|triton|nv|venv|\w+_cache)|site-packages|node_modules"
    r"|torch(inductor|elastic)_[^/]*|torch_extensions|triton_cache|pymp-[^/]*|fp4audit-runs)(/|$)"
    r"|^/(dev|proc|sys)/|/nsight[-_]systems|\.(pyc|lock|fp4audit|job\.log|fp4audit\.\d+\.partial)$"
)
_Stamp = tuple[int, int, int]


class JobFiles:
    """Looks in the working folder and at what the command names. The probe tells of the rest."""

    def __init__(self, command: list[str], run_folder: Path) -> None:
        self._here, self._run_folder = Path.cwd(), run_folder
        named = [Path(os.path.abspath(path)) for path in named_paths(command)]  # noqa: PTH100
        # A folder above this one, such as "/" from some expression, is too wide.
        self._roots = [*(p for p in named if p not in self._here.parents), self._here]
        self._before = dict(self._walk(self._roots))
        self._started_ns = time.time_ns() - 20_000_000  # files get their times from a coarse clock

    def changes(self, wrote: Mapping[str, bool]) -> dict[str, str]:
        """By shareable name. `wrote` says of each file whether it was there before."""
        now = dict(self._walk(self._roots))
        told = dict(self._walk(Path(path) for path in wrote if path not in now))
        changed = {path: DELETED for path in self._before if not os.path.lexists(path)}
        for path, stamp in (now | told).items():
            if path in self._before:
                changed |= {path: REPLACED} if stamp != self._before[path] else {}
            elif stamp[0] >= self._started_ns or path in wrote:
                changed[path] = REPLACED if wrote.get(path) else WRITTEN
        kept = sorted(changed, key=lambda path: (changed[path] == WRITTEN, path))[:_MOST_FILES]
        return {shareable_name(path): changed[path] for path in kept}

    def _walk(self, roots: Iterable[Path]) -> Iterator[tuple[str, _Stamp]]:
        """The shallowest first, for as long as a user would not notice."""
        waiting, deadline = deque(map(str, roots)), time.monotonic() + _LOOK_S
        named, own_streams = set(waiting), _own_streams()
        while waiting and time.monotonic() < deadline:
            path = waiting.popleft()
            if not is_the_jobs(path, self._run_folder):
                continue
            with suppress(OSError, ValueError):
                status = os.stat(path, follow_symlinks=path in named)  # noqa: PTH116
                if stat.S_ISDIR(status.st_mode):
                    with os.scandir(path) as entries:
                        waiting += (e.path for e, _ in zip(entries, range(20_000), strict=False))
                elif stat.S_ISREG(status.st_mode) and _identity(status) not in own_streams:
                    yield path, (status.st_mtime_ns, status.st_size, status.st_ino)


def is_the_jobs(path: str, run_folder: Path) -> bool:
    """Neither a cache's nor fp4audit's own."""
    inside = path.removeprefix(f"{Path.cwd()}{os.sep}")
    is_own = f"{path}{os.sep}".startswith(f"{run_folder}{os.sep}")
    return not is_own and (path == str(Path.cwd()) or not _NOT_THE_JOBS.search(inside))


def shareable_name(path: str) -> str:
    """Relative to the working folder. Outside it, no more folders than a checkpoint's own."""
    file = Path(path)
    if file.is_relative_to(Path.cwd()):
        name = str(file.relative_to(Path.cwd()))
    else:
        numbered = re.search(r"/((step|checkpoint|iter|global_step)[-_]?\d+/.*)", path)
        name = f".../{numbered[1] if numbered else file.name}"
    return without_paths(name.encode(errors="replace").decode())


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _own_streams() -> set[tuple[int, int]]:
    streams = set()
    for descriptor in (1, 2):
        with suppress(OSError):
            streams.add(_identity(os.fstat(descriptor)))
    return streams
