"""Under --keep-writes, notes the old files that a job's usual ways to save replace or delete."""

import os
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..events import Wrote
from ..patching import substitute
from ..record import Record

_REPLACING = ("torch.serialization:save", "safetensors.torch:save_file", "os:replace", "os:rename")
_DELETING = ("os:remove", "shutil:rmtree", "pathlib:Path.unlink")


def note_losses(record: Record) -> None:
    started = time.time()

    def changing(is_deletion: bool, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        loss = None
        with suppress(LookupError, OSError, TypeError, ValueError):
            path = str(Path(args[0 if is_deletion else 1]).absolute())
            if os.lstat(path).st_mtime < started and "__pycache__" not in path:
                loss = Wrote(path, replaced=not is_deletion, deleted=is_deletion)
        result = original(*args, **kwargs)
        if loss:
            record.write(loss)
        return result

    for target in (*_REPLACING, *_DELETING):
        substitute(target, partial(changing, target in _DELETING))
