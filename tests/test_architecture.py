"""Imports point one way."""

import ast
import sys
from graphlib import TopologicalSorter

from support import ROOT

import fp4audit

SOURCE = ROOT / "src" / "fp4audit"
# Each may import those before it. The audit's model precedes the attribution that fills it, and
# the verdict's findings the rules that make them.
ORDER = """errors limits files data wording precision patterns toml_text sqlite_file marking
    probe guard capture readers audit kernels figures
    attribution loading policy verdict checks render bench compare preview watch doctor api cli
    __main__""".split()  # noqa: SIM905
JOB_LIBRARIES = {"torch", "transformer_engine", "nvtx"}


def name_of(path):
    return ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")


FILES = {name_of(path): path for path in SOURCE.rglob("*.py")}


def imports_of(module):
    """Those inside functions too."""
    package = module.split(".")[: None if FILES[module].stem == "__init__" else -1]
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else []
            base = ".".join([*start, *filter(None, [node.module])])
            yield from (n if (n := f"{base}.{a.name}") in FILES else base for a in node.names)


# The package's own __init__ only lends out names from the top of the order.
IMPORTS = {module: set(imports_of(module)) - {"fp4audit"} for module in FILES if "." in module}


def part(module):
    return module.split(".")[1]


def test_imports_point_one_way():
    backward = [
        (module, imported)
        for module, own in IMPORTS.items()
        for imported in own & FILES.keys()
        if ORDER.index(part(imported)) > ORDER.index(part(module))
    ]

    assert {part(module) for module in IMPORTS} == set(ORDER)
    assert backward == []


def test_no_part_hides_a_public_name():
    """Importing a part named `step` would replace the function `fp4audit.step`."""
    assert set(ORDER).isdisjoint(fp4audit.__all__)


def test_no_modules_import_each_other():
    assert "fp4audit.audit.model" in TopologicalSorter(IMPORTS).static_order()


def test_the_probe_needs_only_what_the_job_has():
    for module in (module for module in IMPORTS if part(module) == "probe"):
        outside = {name for name in IMPORTS[module] if not name.startswith("fp4audit.probe")}
        assert {name.split(".")[0] for name in outside} <= sys.stdlib_module_names | JOB_LIBRARIES
        assert "from fp4audit" not in FILES[module].read_text()


def test_the_guard_needs_only_the_standard_library():
    imported = {name for module in IMPORTS if part(module) == "guard" for name in IMPORTS[module]}
    outside = {name for name in imported if not name.startswith("fp4audit.guard")}

    assert {name.split(".")[0] for name in outside} <= sys.stdlib_module_names


def test_the_probe_shares_only_what_passes_between_it_and_the_rest():
    shared = {
        (part(module) == "bench", imported.split(".")[2])
        for module, own in IMPORTS.items()
        for imported in own
        if part(module) != "probe" and imported.startswith("fp4audit.probe.")
    }

    assert shared == {(False, x) for x in ("events", "folders", "labels", "plan")} | {
        (True, "timing")
    }
