"""Puts a framework's plain transports in place of those that need real peers, and says so."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..record import Record


class Replacement(NamedTuple):
    what: str  # a transport, or something that cannot do without one
    unproved: str
    settings: Mapping[str, Any]


def replace(record: Record, configs: Sequence[Any], replacements: Iterable[Replacement]) -> None:
    """Change each setting in the configs that have it. Every change is named in the report."""
    made: list[Replacement] = []
    for each in list(replacements):  # all are chosen by the job's own settings
        changed = {}
        for name, value in each.settings.items():
            for config in configs:
                if (own := getattr(config, name, value)) != value and (own or value):
                    setattr(config, name, value)
                    changed[name] = value
        if changed:
            made.append(each._replace(settings=changed))
    if made:
        settings = (f"{name}={value}" for each in made for name, value in each.settings.items())
        record.note(
            f"Rehearsed without {', '.join(each.what for each in made)} ({', '.join(settings)}). "
            f"Unproved: {'; '.join(each.unproved for each in made)}."
        )
