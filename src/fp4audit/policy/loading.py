"""Settings from a preset, then a file, then flags. docs/policy.md describes them."""

import os
from dataclasses import replace
from pathlib import Path

from fp4audit.data import load_rules
from fp4audit.policy.files import find_config, presets, read_config
from fp4audit.policy.plugins import load_plugins
from fp4audit.policy.schema import refine
from fp4audit.policy.settings import Settings
from fp4audit.policy.table import Table


def load_settings(
    path: str | os.PathLike[str] | None = None,
    *,
    preset: str | None = None,
    expect: str | None = None,
    fail_on: str | None = None,
    allow_high_precision: float | None = None,
    ranks: str | None = None,
) -> Settings:
    """The settings in `path`, or else in the nearest file that has some. Keywords override them."""
    path = find_config(Path.cwd()) if path is None else Path(path)
    return settings_from(
        Table(read_config(path) if path else {}, str(path)),
        preset=preset,
        expect=expect,
        fail_on=fail_on,
        allow_high_precision=allow_high_precision,
        ranks=ranks,
    )


def settings_from(file: Table, **flags: object) -> Settings:
    """Builds settings from a preset, a file and the flags that are not None."""
    given = Table({key: value for key, value in flags.items() if value is not None}, "the options")
    in_file = file.choice("preset", presets())
    name = given.choice("preset", presets()) or in_file or "default"
    settings = Settings(plugins=load_plugins())
    for table in (Table(load_rules(f"presets/{name}"), f"the preset {name}"), file, given):
        settings = refine(settings, table)
    return replace(settings, expected_by="--expect") if "expect" in given.values else settings
