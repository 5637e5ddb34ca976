"""Does once, in the interpreter that forked.py forks, what every command does as it starts."""

import gc
import re
from importlib import import_module
from pathlib import Path

import fp4audit
from fp4audit.audit import store
from fp4audit.checks import RULES
from fp4audit.data import RULES_DIR, load_rules
from fp4audit.kernels.classifier import Classifier
from fp4audit.policy.loading import settings_from
from fp4audit.policy.table import Table
from fp4audit.render.report_document import describe
from fp4audit.verdict.judge import judge

_PACKAGE = Path(fp4audit.__file__).parent
_PARTS = (
    "attribution",
    "bench",
    "checks",
    "cli",
    "compare",
    "loading",
    "policy",
    "readers",
    "render",
)

for path in (path for part in _PARTS for path in (_PACKAGE / part).rglob("[!_]*.py")):
    if not re.search("^import torch", path.read_text(), re.MULTILINE):
        import_module(".".join(path.relative_to(_PACKAGE.parent).with_suffix("").parts))
# multiprocessing runs the script `pytest` again in each fork, as far as its imports.
for library in ("_pytest.config", "charset_normalizer", "forked", "numpy.ma"):
    import_module(library)
for path in RULES_DIR.rglob("*.toml"):
    load_rules(str(path.relative_to(RULES_DIR).with_suffix("")))
Classifier.built_in("any kernel")
# One report compiles the patterns that all share, and lists the installed packages.
_AUDIT = Path(__file__).parents[1] / "examples" / "recordings" / "clean_current.fp4audit"
describe(judge(store.load(_AUDIT), settings_from(Table({}, "no file")), RULES))
gc.freeze()  # or each fork's first collection would copy all of this
