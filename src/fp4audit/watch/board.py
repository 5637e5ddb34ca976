"""Writes a campaign's gauges as TensorBoard events."""

import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from fp4audit.watch.series import Point


class Board:
    """Writes in the caller's thread, since the library's own writer hangs once its thread fails."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: Any = None
        self._step: int | None = None

    def write(self, point: Point, errors: int, warnings: int) -> None:
        """Each gauge's worst layer, and the counts of open findings.

        After an OSError the next call begins a new file, since a torn record ends the old one.
        """
        library = _library()
        event, summary = library.proto.event_pb2, library.proto.summary_pb2.Summary
        scalars = {name: max(layers.values()) for name, layers in point.gauges.items() if layers}
        scalars |= {"errors": errors, "warnings": warnings}
        values = [summary.Value(tag=f"fp4audit/{k}", simple_value=x) for k, x in scalars.items()]
        events = [{"summary": summary(value=values)}]
        if self._step is None or point.step <= self._step:
            # TensorBoard then drops what an earlier attempt wrote from this step on.
            events.insert(0, {"session_log": event.SessionLog(status=event.SessionLog.START)})
        try:
            if self._file is None:
                self._file = library.RecordWriter(str(self._new_path()))
                events.insert(0, {"file_version": "brain.Event:2"})
            for each in events:
                record = event.Event(wall_time=point.time, step=point.step, **each)
                self._file.write(record.SerializeToString())
            self._file.flush()
        except OSError:
            self.close()
            raise
        self._step = point.step

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            with suppress(OSError):  # `write` has reported it
                file.close()

    def _new_path(self) -> Path:
        """Readers take files in the order of their names. A relative path could read as a URL."""
        self._folder.mkdir(parents=True, exist_ok=True)
        return self._folder.absolute() / f"events.out.tfevents.{time.time():.6f}.fp4audit"


def _library() -> Any:
    """It would import torch where there is one, which takes seconds and hundreds of megabytes."""
    hides_torch = "torch" not in sys.modules
    if hides_torch:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        import tensorboardX
    finally:
        if hides_torch:
            del sys.modules["torch"]
    return tensorboardX
