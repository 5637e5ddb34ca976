"""Does once, in the interpreter that forked.py forks, what every command does as it starts."""

import gc
import re
from functools import cache
from importlib import import_module
from pathlib import Path

import fp4audit
from fp4audit.api import Result
from fp4audit.audit import store
from fp4audit.checks import RULES
from fp4audit.data import RULES_DIR, load_rules
from fp4audit.kernels.classifier import Classifier
from fp4audit.policy import loading
from fp4audit.policy.files import PYPROJECT, has_tool_table
from fp4audit.policy.table import Table
from fp4audit.render.formats import REPORT
from fp4audit.verdict.judge import judge

_PACKAGE = Path(fp4audit.__file__).parent
_OF_THE_JOB = ("probe", "guard")
_NEEDS_MORE = re.compile(r"^(?:import|from) (?:torch|tensorboardX)", re.MULTILINE)

for path in _PACKAGE.glob("*/**/[!_]*.py"):
    names = path.relative_to(_PACKAGE.parent).with_suffix("").parts
    if names[1] not in _OF_THE_JOB and not _NEEDS_MORE.search(path.read_text()):
        import_module(".".join(names))
# multiprocessing runs the script `pytest` again in each fork, as far as its imports.
for library in ("_pytest.config", "forked", "numpy.ma", "resource"):
    import_module(library)
for path in RULES_DIR.rglob("*.toml"):
    load_rules(str(path.relative_to(RULES_DIR).with_suffix("")))
Classifier.built_in("any kernel")
# A test that brings a plugin has an interpreter of its own.
loading.load_plugins = cache(loading.load_plugins)
# One report compiles the patterns and templates that all share.
_ROOT = Path(__file__).parents[1]
_AUDIT = _ROOT / "examples" / "recordings" / "clean_current.fp4audit"
has_tool_table(_ROOT / PYPROJECT)
_RESULT = Result(judge(store.load(_AUDIT), loading.settings_from(Table({}, "no file")), RULES))
for name in REPORT:
    _RESULT.render(name)
gc.freeze()  # or each fork's first collection would copy all of this
