"""Dimensions that Transformer Engine refuses, or serves by a slow path."""

from collections.abc import Iterator

from fp4audit.bench.record import Shape
from fp4audit.bench.results import Caution
from fp4audit.data import load_rules

# Frameworks pad each expert's tokens; this is what the strictest recipe, NVFP4, asks for.
EXPERT_PADDING = 128


def cautions(shape: Shape) -> Iterator[Caution]:
    if shape.kept_high:
        return
    refusing: set[str] = set()
    for limit in load_rules("alignment")["limit"]:
        sizes = (
            ("tokens", shape.tokens // shape.experts, limit["tokens"]),
            ("inputs", shape.inputs, limit["features"]),
            ("outputs", shape.outputs, limit["features"]),
        )
        remedies = [
            f"{size} {name} to {_round_up(size, multiple)}"
            for name, size, multiple in sizes
            if size % multiple
        ]
        recipes = tuple(recipe for recipe in limit["recipes"] if recipe not in refusing)
        if remedies and recipes:
            raises = "slow_path" not in limit
            refusing.update(recipes if raises else ())
            effect = limit.get("slow_path", "Transformer Engine raises")
            yield Caution(recipes, raises, f"{effect}; pad {', '.join(remedies)}")


def padded_for_experts(tokens: int, experts: int) -> int:
    return _round_up(tokens, experts * EXPERT_PADDING)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
