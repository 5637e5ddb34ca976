"""For scripts that mark their steps themselves. Outside `fp4audit check` this does nothing."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def step() -> None:
    """Mark the end of a training step. After the last one that is needed, raises SystemExit."""
    if probe := _probe():
        probe.step_hooks.guarded(probe.boundaries.marked)


@contextmanager
def training() -> Iterator[None]:
    """Enclose the training loop: from here on only `step()` ends a step, and counting restarts."""
    if probe := _probe():
        probe.step_hooks.guarded(probe.boundaries.expect_marks)
    yield


def _probe() -> Any:
    return getattr(sys.modules.get("fp4audit_probe.install"), "probe", None)
