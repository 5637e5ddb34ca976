"""Does once, in the interpreter that forked.py forks, what every command does as it starts."""

import re
from importlib import import_module
from pathlib import Path

import fp4audit
from fp4audit.data import RULES_DIR, load_rules
from fp4audit.kernels.classifier import Classifier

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
for library in ("charset_normalizer", "forked", "numpy.ma"):
    import_module(library)
for path in RULES_DIR.rglob("*.toml"):
    load_rules(str(path.relative_to(RULES_DIR).with_suffix("")))
Classifier.built_in("any kernel")
