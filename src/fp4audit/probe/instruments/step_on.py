"""`--step-on MODULE:FUNCTION`: a step ends each time that function returns."""

import functools
import sys
from typing import Any

from ..boundaries import Boundaries
from ..events import Problem
from ..hooks import Hooks
from ..instrument import Instrument
from ..patching import FAILED
from ..record import Record


class StepOn(Instrument):
    def __init__(self, record: Record, target: str, hooks: Hooks, boundaries: Boundaries) -> None:
        super().__init__(record)
        self._target, self._step_hooks, self._boundaries = target, hooks, boundaries
        boundaries.expect_marks()

    def begin(self) -> None:
        # By the first GEMM, the script has defined its functions and imported its modules.
        module_name, _, qualified_name = self._target.partition(":")
        *path, name = qualified_name.split(".")
        try:
            owner = functools.reduce(getattr, path, sys.modules[module_name])
            getattr(owner, name)
        except (KeyError, AttributeError):
            message = f"cannot observe {self._target}: the job has not imported or defined it"
            self.record.write(Problem(message, hides_steps=True))
            return
        self._step_hooks.observe(
            owner, name, lambda *_, **__: self._returned, everywhere=not path, breaks_graph=True
        )

    def _returned(self, result: Any) -> None:
        if result is not FAILED:
            self._boundaries.marked()
