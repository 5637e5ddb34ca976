"""Describes what a program can rely on, in whichever fp4audit is imported.

With a release installed, `python tests/released.py` writes its description into data/released/.
"""

import dataclasses
import inspect
import json
import lzma
import tempfile
import typing
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import click
import pytest
from click.testing import CliRunner

import fp4audit
from fp4audit.cli import main

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "tests" / "data" / "released"


def parameters(function):
    def default(parameter):
        plain = isinstance(parameter.default, str | int | float | tuple | None)
        return repr(parameter.default) if plain else parameter.default is not parameter.empty

    found = inspect.signature(function).parameters.values()
    described = {each: [each.name, each.kind.name, default(each)] for each in found}
    return {
        "positional": [v for each, v in described.items() if each.kind is not each.KEYWORD_ONLY],
        "keywords": {v[0]: v for each, v in described.items() if each.kind is each.KEYWORD_ONLY},
    }


def members(class_):
    names = [name for name in vars(class_) if not name.startswith("_")]
    fields = [each.name for each in getattr(class_, "__dataclass_fields__", {}).values()]
    methods = [name for name in names if inspect.isroutine(getattr(class_, name))]
    return {
        "built with": parameters(class_) if dataclasses.is_dataclass(class_) else None,
        "members": dict.fromkeys([*fields, *names], True),
        "methods": {name: parameters(getattr(class_, name)) for name in methods},
    }


def flags(command):
    return {
        spelling: {
            "takes a value": not getattr(option, "is_flag", False),
            "repeats": option.multiple or option.nargs == -1,
            "choices": dict.fromkeys(getattr(option.type, "choices", ()), True),
            "default": option.default if isinstance(option.default, str | int | float) else None,
        }
        for option in command.params
        for spelling in (*option.opts, *option.secondary_opts)
    }


def surface():
    exported = {name: getattr(fp4audit, name) for name in fp4audit.__all__}
    rows = {
        table: (typing.get_args(hint) or [hint])[0]
        for table, hint in typing.get_type_hints(fp4audit.Audit).items()
    }
    result = fp4audit.report(ROOT / "examples" / "recordings" / "outside_autocast.fp4audit")
    return {
        "names": dict.fromkeys(exported, True),
        "functions": {n: parameters(v) for n, v in exported.items() if inspect.isfunction(v)},
        "classes": {n: members(v) for n, v in exported.items() if inspect.isclass(v)},
        "rows": {name: members(row) for name, row in rows.items() if dataclasses.is_dataclass(row)},
        "a result": {name: True for name in vars(result) if not name.startswith("_")},
        "flags": {name: flags(command) for name, command in main.commands.items()},
    }


def commands():
    """Every recording, through each command that takes it."""
    data = Path("tests", "data")
    recordings = Path("examples", "recordings")
    for folder in (recordings, data / "traces"):
        for path in sorted((ROOT / folder).iterdir()):
            if path.suffix != ".md":
                yield f"report {folder / path.name}"
    for path in sorted((ROOT / data / "bench").glob("*.json")):
        yield f"bench {data / 'bench' / path.name}"
    for name in ("clean_current", "outside_autocast"):
        yield f"compare {data / 'bench' / 'clean_bf16.fp4audit'} {recordings / name}.fp4audit"


@contextmanager
def in_the_checkout():
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        patch.setenv("COLUMNS", "100")
        yield


def outputs(command):
    """The exit code, and each format as a structure: lines of text are keys."""
    suffixes = ("txt", "json", *(("md", "sarif", "xml") if command.startswith("report") else ()))
    with tempfile.TemporaryDirectory() as folder, in_the_checkout():
        files = {suffix: Path(folder, f"output.{suffix}") for suffix in suffixes}
        options = [word for file in files.values() for word in ("-o", str(file))]
        done = CliRunner().invoke(main, [*command.split(), *options], catch_exceptions=False)
        found = {suffix: _READERS[suffix](file.read_text()) for suffix, file in files.items()}
    return {"exit": done.exit_code, **found}


def _lines(text):
    return {" ".join(line.split()): True for line in click.unstyle(text).splitlines()}


def _sarif(text):
    (run,) = json.loads(text)["runs"]
    return {"results": run["results"], "exit": run["invocations"][0]["exitCode"]}


def _junit(text):
    cases = ElementTree.fromstring(text).iter("testcase")
    return {case.get("name"): {child.tag: child.text for child in case} for case in cases}


_READERS = {"txt": _lines, "md": _lines, "json": json.loads, "sarif": _sarif, "xml": _junit}

if __name__ == "__main__":
    (FOLDER / "surface.json").write_text(json.dumps(surface()) + "\n")
    everything = json.dumps({command: outputs(command) for command in commands()})
    (FOLDER / "outputs.json.xz").write_bytes(lzma.compress(everything.encode()))
