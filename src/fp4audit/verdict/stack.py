"""The frameworks that ran a job, so that advice can be given in their terms.

`rules/frameworks/` has a file for each, and its README explains the keys.
"""

import re
from functools import cached_property, reduce
from typing import Any

import msgspec

from fp4audit.audit.model import Audit
from fp4audit.data import RULES_DIR, load_rules

Table = dict[str, Any]


class _Sign(msgspec.Struct, forbid_unknown_fields=True):
    package: str | None = None
    before: list[int] = []
    layer_type: str | None = None
    command: str = ""
    options: dict[str, str] = {}
    converted: bool = False
    asked_without_recipe: bool = False
    alone: bool = False


class Filter(msgspec.Struct, forbid_unknown_fields=True):
    """How a framework's settings leave layers out of its conversion."""

    excluding: str = ""
    including: str = ""
    automatic: str | None = None
    least: str = ""
    entry: str = "{}"


class Terms(msgspec.Struct, forbid_unknown_fields=True):
    """A file of `rules/frameworks/`, or several of them merged."""

    level: int = 0
    signs: list[_Sign] = []
    has_eager_casts: bool = False
    has_selectors: bool = False
    formats: dict[str, str] = {}
    recipe_flags: dict[str, str] = {}
    recipe_setting: str = "{flag} {value}"
    recipe_values: dict[str, str] = {}
    filter: Filter = msgspec.field(default_factory=Filter)
    causes: Table = {}
    numerics: Table = {}
    gradients: Table = {}
    collectives: Table = {}


class Stack:
    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        self.options = {option.name: option.value for option in audit.options}

    @cached_property
    def frameworks(self) -> list[str]:
        """The names of those that ran, from the innermost to the outermost."""
        names = (path.stem for path in (RULES_DIR / "frameworks").glob("*.toml"))
        known = {name: msgspec.convert(load_rules(f"frameworks/{name}"), Terms) for name in names}
        shown = [(name, sign) for name in known for sign in known[name].signs if self._shows(sign)]
        ran = {name for name, sign in shown if not sign.alone} or {name for name, _ in shown}
        return sorted(ran, key=lambda name: (known[name].level, name))

    def _shows(self, sign: _Sign) -> bool:
        audit, layers = self._audit, self._audit.layers
        types = (layer.type or "" for layer in layers)
        converted = (layer.converted and not layer.quantized_weight for layer in layers)
        origins = {request.origin for request in audit.requests}
        return (
            (sign.package is None or sign.package in audit.run.versions)
            and (not sign.before or _release(audit.run.versions[sign.package or ""]) < sign.before)
            and re.search(sign.command, audit.run.command or "") is not None
            and sign.options.items() <= self.options.items()
            and (not sign.asked_without_recipe or origins == {"framework"})
            and (not sign.converted or any(converted))
            and (not sign.layer_type or any(map(re.compile(sign.layer_type).search, types)))
        )

    @cached_property
    def terms(self) -> Terms:
        files = [load_rules(f"frameworks/{name}") for name in self.frameworks]
        return msgspec.convert(reduce(_merged, files, Table()), Terms)

    @cached_property
    def asked_recipe(self) -> dict[str, str]:
        """The options of a recipe that a framework's own settings name."""
        audit, options = self._audit, self.options.items()
        asked = {k.removeprefix("recipe."): v for k, v in options if k.startswith("recipe.")}
        # Audits from before these options have the launcher's format, unless the script took over.
        launched = audit.run.settings.get("ACCELERATE_FP8_FORMAT", "HYBRID").upper()
        is_unread = all(request.origin != "framework" for request in audit.requests)
        return {"fp8_format": launched} if is_unread and launched != "HYBRID" else asked

    def table(self, file: str, name: str) -> Table:
        """A table of a file in `rules/`, with the frameworks' changes."""
        return _merged(load_rules(file)[name], getattr(self.terms, file).get(name, {}))

    @cached_property
    def has_compiled_casts(self) -> bool:
        """Whether most are a compiler's, which shares them among layers and fuses them."""
        casts = [kernel for kernel in self._audit.kernels if kernel.role == "quantization"]
        compiled = (each for each in casts if re.match(r"triton_(poi|red|per)_", each.name))
        return 2 * sum(each.total_us for each in compiled) > sum(each.total_us for each in casts)

    @cached_property
    def has_eager_casts(self) -> bool:
        """Whether the casts are strings of ordinary kernels, which a compiler would fuse."""
        casts = [kernel.name for kernel in self._audit.kernels if kernel.role == "quantization"]
        is_compiled = any(name.startswith("triton_") for name in casts)
        return self.terms.has_eager_casts and bool(casts) and not is_compiled

    @cached_property
    def idle_topic(self) -> str:
        """The topic whose advice fits this job's idle time."""
        if self.has_eager_casts:
            return "eager-casts"
        return "host-with-graphs" if any(gemm.captured for gemm in self._audit.gemms) else "host"

    def words(self, topic: str, file: str = "causes") -> dict[str, str]:
        """A topic's `text`, `fix` and `brief_fix` in a file of `rules/`, for this job."""
        words = self.table(file, topic)
        parts = [words["fix"]] if isinstance(words["fix"], str) else words["fix"]
        return words | {"fix": "; ".join(parts), "brief_fix": parts[0]}


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _merged(inner: Table, outer: Table) -> Table:
    return inner | {
        key: _merged(inner.get(key, {}), value) if isinstance(value, dict) else value
        for key, value in outer.items()
    }
