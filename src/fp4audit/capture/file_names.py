"""Names the job's files in an audit, which is made to be shared."""

import re
from collections.abc import Mapping
from pathlib import Path

from fp4audit.capture.redaction import without_paths
from fp4audit.guard.orders import WRITTEN

_MOST_FILES = 5000


def shareable_changes(changes: Mapping[str, str]) -> dict[str, str]:
    """Names a job's changes for its audit: old files first, in case there are too many."""
    kept = sorted(changes, key=lambda path: (changes[path] == WRITTEN, path))[:_MOST_FILES]
    return {shareable_name(path): changes[path] for path in kept}


def shareable_name(path: str) -> str:
    """Names a file from the working folder. Outside it, only a checkpoint's own folders stay."""
    file = Path(path)
    if file.is_relative_to(Path.cwd()):
        name = str(file.relative_to(Path.cwd()))
    elif file.is_absolute():
        numbered = re.search(r"/((step|checkpoint|iter|global_step)[-_]?\d+/.*)", path)
        name = f".../{numbered[1] if numbered else file.name}"
    else:
        name = path
    return without_paths(name.encode(errors="replace").decode())
