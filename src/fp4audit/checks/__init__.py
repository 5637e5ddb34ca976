"""The rules. Each is a module with a `RULE` name, a `check`, and its manual as its docstring."""

from importlib import import_module
from importlib.util import find_spec

from fp4audit.data import load_rules
from fp4audit.verdict.judge import Rule

_MODULES = (f"{__name__}.{name.replace('-', '_')}" for name in load_rules("checks"))
# The others judge two runs, and lie in `compare`.
RULES: tuple[Rule, ...] = tuple(map(import_module, filter(find_spec, _MODULES)))
