"""What a collective carries and who carries it, by the rows of `rules/collectives.toml`."""

import re

from fp4audit.data import load_rules
from fp4audit.probe.events import Collective

OTHER = "other"


def purpose_of(call: Collective) -> tuple[str, str | None]:
    """Its purpose, and the scheme of parallelism."""
    context = " ".join([*call.callers, f"group {call.group}"])
    is_integer = "int" in call.type and call.bits > 8
    traits = {*call.traits, "integer"} if is_integer else set(call.traits)
    for row in load_rules("collectives")["purpose"]:
        if (
            re.fullmatch(row.get("op", ".*"), call.op)
            and all((t.lstrip("!") in traits) != t.startswith("!") for t in row.get("traits", []))
            and re.search(row.get("context", ""), context, re.VERBOSE)
        ):
            return row["purpose"], row.get("scheme")
    return OTHER, None


def transport_of(kernel: str) -> tuple[str, str]:
    """The library that a communication kernel is of, and its purpose."""
    rows = load_rules("collectives")["transport"]
    row: dict[str, str] = next((row for row in rows if re.search(row["match"], kernel)), {})
    return row.get("name", "custom kernels"), row.get("purpose", OTHER)


def operation_in(name: str) -> str | None:
    patterns: dict[str, str] = load_rules("collectives")["operations"]
    return next((op for op in patterns if re.search(patterns[op], name, re.IGNORECASE)), None)
