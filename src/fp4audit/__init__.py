"""Audit the precision that a training job really runs in."""

from importlib import import_module
from typing import TYPE_CHECKING

from fp4audit.errors import InputError
from fp4audit.marking import step, training

__version__ = "0.1.0"
__all__ = [
    "Audit",
    "Finding",
    "Gap",
    "InputError",
    "Result",
    "Settings",
    "Unjudged",
    "Where",
    "__version__",
    "check",
    "load_settings",
    "report",
    "step",
    "training",
]

# Training jobs import this package for `step`, so the rest is loaded when it is first used.
if TYPE_CHECKING:
    from fp4audit.api import Result, check, report
    from fp4audit.audit.model import Audit, Gap
    from fp4audit.policy.loading import load_settings
    from fp4audit.policy.settings import Settings
    from fp4audit.verdict.finding import Finding, Unjudged, Where
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        homes = map(import_module, ("fp4audit.api", "fp4audit.verdict.finding"))
        return next(getattr(home, name) for home in homes if hasattr(home, name))
