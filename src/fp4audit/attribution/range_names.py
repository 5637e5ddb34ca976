"""What a range's name says about the kernels inside it, by the rows of `rules/ranges.toml`."""

import re
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from fp4audit.attribution.operators import Product, product
from fp4audit.data import load_rules

# emit_nvtx numbers every call, which makes each name unique.
_CALL_NUMBERS = re.compile(r", (?:seq|op_id) = -?\d+|, input_op_ids = .*")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_PATH = re.compile(r"[\w./:\[\] -]{1,200}")
_SEPARATORS = "._/: -"


class Meaning(NamedTuple):
    role: str | None = None
    pass_: str | None = None  # a pass of the model, or only "forward" or "backward"
    library_layer: str | None = None  # a class of layer, the same for all instances
    kind: str | None = None
    type: str | None = None
    user_layer: str | None = None
    on_engine: bool = False
    product: Product | None = None


def meanings(names: Iterable[str]) -> tuple[list[Meaning], list[int]]:
    """The distinct meanings, and for each name its index among them. The first means nothing."""
    numbers = {Meaning(): 0}
    by_name: dict[str, int] = {}
    indices = []
    for name in names:
        name = _CALL_NUMBERS.sub("", name)
        if name not in by_name:
            by_name[name] = numbers.setdefault(_meaning(name), len(numbers))
        indices.append(by_name[name])
    return list(numbers), indices


def join_layers(outermost_first: Iterable[str]) -> str:
    """Nested ranges as one path. A name that repeats its parent's path already is one."""
    path = parent = ""
    for name in outermost_first:
        repeats = name == parent or name.startswith((f"{parent}.", f"{parent}/"))
        path = path + name[len(parent) :] if repeats else f"{path}.{name}"
        parent = name
    return path.lstrip(".")


def _meaning(name: str) -> Meaning:
    rules = load_rules("ranges")
    stem = name.partition(", sizes = ")[0].strip()
    if (operator := _pattern(rules["kineto"]["operators"]).fullmatch(stem)) and operator["product"]:
        return Meaning("gemm", product=product(name))
    for row in rules["range"]:
        if match := _pattern(row["match"]).fullmatch(stem):
            groups = match.groupdict()
            return Meaning(
                role=row.get("role"),
                pass_=groups.get("pass") or row.get("pass"),
                library_layer=".".join(filter(None, map(groups.get, ("layer", "part")))) or None,
                kind=row.get("kind"),
                type=row.get("type"),
                on_engine=row.get("engine", False),
            )
    return _users_meaning(stem)


def _users_meaning(name: str) -> Meaning:
    rules = load_rules("ranges")["user"]
    passes = {rules["passes"].get(word.lower()) for word in _pass_words().findall(name)}
    # "backward_dgrad" is Dgrad, but "forward_backward" is no one pass.
    passes = passes - {"forward", "backward"} or passes
    prefix = _pattern(rules["prefix"]).match(name)
    if prefix and prefix["module_call"]:
        return Meaning(pass_="forward", user_layer=name[prefix.end() :])
    layer = name[prefix.end() :] if prefix else name
    layer = _pass_words().sub("", layer).strip(_SEPARATORS)
    is_phase = {word.lower() for word in _WORD.findall(layer)} <= _phase_words()
    return Meaning(
        pass_=passes.pop() if len(passes) == 1 else None,
        user_layer=layer if _PATH.fullmatch(layer) and not is_phase else None,
    )


@cache
def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.VERBOSE)


@cache
def _pass_words() -> re.Pattern[str]:
    words = "|".join(load_rules("ranges")["user"]["passes"])
    # A feed_forward is a layer.
    return re.compile(rf"(?:^|(?<!feed)[{_SEPARATORS}])({words})(?![a-z])", re.IGNORECASE)


@cache
def _phase_words() -> set[str]:
    rules = load_rules("ranges")["user"]
    return {*rules["phases"].split(), *rules["passes"]}
