"""`--step-on MODULE:FUNCTION`: a step ends each time that function returns."""

import functools
import sys
from typing import Any

from .core import Probe
from .hooks import FAILED
from .instrument import Instrument


class StepOn(Instrument):
    def __init__(self, probe: Probe, target: str) -> None:
        self._probe, self._target = probe, target
        probe.boundaries.expect_marks()

    def begin(self) -> None:
        # By the first GEMM, the script has defined its functions and imported its modules.
        probe, target = self._probe, self._target
        module_name, _, qualified_name = target.partition(":")
        *path, name = qualified_name.split(".")

        def end_step(result: Any) -> None:
            if result is not FAILED:
                probe.boundaries.marked()

        try:
            owner = functools.reduce(getattr, path, sys.modules[module_name])
        except (KeyError, AttributeError):
            probe.record.problem(f"cannot observe {target}: the job has not imported or defined it")
            return
        original = getattr(owner, name, None)
        probe.hooks.patch(owner, name, lambda *_, **__: end_step, breaks_graph=True)
        # `from module import function` has made copies of the name by now.
        for module in list(sys.modules.values()) if original and not path else []:
            if getattr(module, "__dict__", {}).get(name) is original:
                setattr(module, name, getattr(owner, name))
