"""One adapter for each training framework. Any number of them may attach to one job.

Each file here defines `ADAPTER`, and is imported as the interpreter starts, so it must not import
torch at its top.
"""

import pkgutil
from importlib import import_module

from ..adapter import Adapter


def adapters() -> list[Adapter]:
    names = (each.name for each in pkgutil.iter_modules(__path__))
    return [import_module(f".{name}", __name__).ADAPTER for name in names]
