"""Weights or activations are gathered wider than the GEMMs that use them.

A tensor that is gathered in 16 bits and then quantized takes twice the bytes that FP8 needs, and
every rank casts all of it.

The rule fires only where the framework can gather that tensor quantized. Gradients are reduced in
high precision by design, and so are the tensors of layers that run any pass in it. The time to be
saved is an estimate: the gathers' exposed time, on the rank that waits least, in proportion to
their bytes. From `warn_step_share` of a step the finding is a warning.
"""

from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from fp4audit.audit.model import Collective, Gemm
from fp4audit.figures.communication import has_peers, size
from fp4audit.figures.costs import by_layer
from fp4audit.figures.ranks import step_times
from fp4audit.precision import BITS, is_low
from fp4audit.verdict.case import Case
from fp4audit.verdict.finding import AT_LEAST_WARNING, Finding, Results, Where
from fp4audit.wording import duration

RULE = "high-precision-communication"
TIMED = True
# The position of a gather, the part of it that quantized layers use, and a GEMM of each of those.
_Uses = Iterator[tuple[int, float, list[Gemm]]]


class _Excess(NamedTuple):
    """A part of a rank's gathers that could travel narrower."""

    row: int  # its position among them
    share: float  # of that row's bytes, which could be saved
    layers: list[Gemm]  # a GEMM of each
    fix: str


def check(case: Case) -> Results:
    if not has_peers(case.audit):
        return
    if unjudged := case.lacks("probe") or case.lacks("collectives"):
        yield unjudged
        return
    gathers = defaultdict(list)
    for row in case.audit.collectives:
        if row.op == "all_gather" and row.scheme:
            gathers[row.rank].append(row)
    # Most ranks of a large job are replicas, so one of each kind is looked into.
    replicas = defaultdict(list)
    for rank, rows in gathers.items():
        ran = tuple(map(attrgetter("module", "executed"), case.by_rank.get(rank, [])))
        replicas[ran, tuple((r.scheme, r.module, r.bits, r.bytes) for r in rows)].append(rank)
    by_fix: dict[str, list[tuple[list[int], list[_Excess]]]] = defaultdict(list)
    for ranks in replicas.values():
        found = list(_excesses(case, ranks[0], gathers[ranks[0]]))
        for fix in dict.fromkeys(excess.fix for excess in found):
            by_fix[fix].append((ranks, [excess for excess in found if excess.fix == fix]))
    for kinds in by_fix.values():
        yield _finding(case, gathers, kinds)


def _excesses(case: Case, rank: int, rows: list[Collective]) -> Iterator[_Excess]:
    every, low = [], []  # a GEMM of each linear layer
    for _, _, gemms in by_layer(case.by_rank.get(rank, [])):
        if (layer := case.intent.layer_of(gemms[0])) and layer.kind == "linear" and gemms[0].flops:
            every.append(gemms[0])
            if all(is_low(gemm.executed) for gemm in gemms):
                low.append(gemms[0])
    for at, part, users in (*_of_weights(case, rows, every, low), *_of_activations(rows, low)):
        bits = rows[at].bits or 0
        if users and bits > 8 and (fix := _offer(case, rows[at], users[0])):
            yield _Excess(at, part * (1 - BITS[users[0].executed] / bits), users, fix)


def _of_weights(case: Case, rows: list[Collective], every: list[Gemm], low: list[Gemm]) -> _Uses:
    spread = (row.purpose == "expert tokens" for row in case.audit.collectives)
    has_experts = any(gemm.groups > 1 for gemm in low) and any(spread)
    owners = {name for row in rows if row.purpose == "weights" for name in row.modules}
    holder = {g.module: next((p for p in _parents(g) if p in owners), None) for g in every}
    # FSDP's root, and a framework's flat buffers, hold whatever no other gather does.
    pools = defaultdict(list)
    for at, row in enumerate(rows):
        if row.purpose == "weights":
            pools[frozenset({*holder.values()} & {*row.modules} or {None})].append(at)
    for held, pool in pools.items():
        if any((rows[at].bits or 0) <= 8 for at in pool):
            continue
        gathered = sum(rows[at].per_step(_elements(rows[at])) for at in pool)
        inside = {g.module: g for g in every if holder[g.module] in held}
        # Experts that are spread over ranks are gathered in a smaller group, or not at all.
        if has_experts and len({rows[at].group_size for at in pool}) == 1:
            inside = {module: g for module, g in inside.items() if g.groups == 1} or inside
        users = [g for g in low if g.module in inside and not _is(case, g, "quantized_weight")]
        # An embedding runs no GEMM, but travels with the head, and is as large.
        wide = (g for g in inside.values() if None in held and _is(case, g, "maps_to_vocabulary"))
        heads = filter(case.intent.is_head, wide)
        times = gathered // max(sum(map(_weights, [*inside.values(), *heads])), 1) or 1
        part = min(times * sum(map(_weights, users)) / max(gathered, 1), 1)
        yield from ((at, part, users) for at in pool)


def _of_activations(rows: list[Collective], low: list[Gemm]) -> _Uses:
    for at, row in enumerate(rows):
        if row.purpose == "activations" and (row.bits or 0) > 8:
            own, elements = set(row.modules), _elements(row) / row.calls
            fitting = (gemm for gemm in low if elements in _activations(gemm))
            yield at, 1, [gemm for gemm in fitting if not own.isdisjoint(_parents(gemm))]


def _elements(row: Collective) -> float:
    return (row.bytes or 0) * 8 / (row.bits or 8)


def _parents(gemm: Gemm) -> list[str]:
    """Its layer's path and those around it, from the innermost."""
    parts = (gemm.module or "").split(".")
    return [".".join(parts[:end]) for end in range(len(parts), 0, -1)]


def _weights(gemm: Gemm) -> int:
    _, inputs, outputs = gemm.forward_shape
    return (inputs or 0) * (outputs or 0) * gemm.groups


def _activations(gemm: Gemm) -> list[int]:
    """The elements of its layer's input, and of its output's gradient."""
    tokens, *features = gemm.forward_shape
    return [(tokens or 0) * (width or 0) for width in features]


def _is(case: Case, gemm: Gemm, column: str) -> bool:
    return bool(getattr(case.intent.layer_of(gemm), column, False))


def _offer(case: Case, row: Collective, gemm: Gemm) -> str | None:
    recipes = {None, *(recipe.name for recipe in case.audit.recipes)}
    for offer in case.stack.table("collectives", "offers").values():
        is_possible = gemm.executed in offer["precisions"] and offer.get("recipe") in recipes
        fits_backend = offer.get("backend") in (None, gemm.backend)
        if is_possible and fits_backend and row.scheme in offer["schemes"]:
            return str(offer["fix"])
    return None


def _finding(
    case: Case, gathers: dict[int, list[Collective]], kinds: list[tuple[list[int], list[_Excess]]]
) -> Finding:
    def saved(rank: int, excesses: list[_Excess], column: str) -> float:
        rows = gathers[rank]
        return sum(e.share * rows[e.row].per_step(getattr(rows[e.row], column)) for e in excesses)

    ranks, excesses = max(kinds, key=lambda kind: saved(kind[0][0], kind[1], "bytes"))
    rows, used = [gathers[ranks[0]][e.row] for e in excesses], excesses[0].layers[0].executed
    cost = f"{size(saved(ranks[0], excesses, 'bytes'))} a step could be saved"
    steps, severity = step_times(case.audit, "measured"), "note"
    timed = [rank for rank in ranks if rank in case.timed_steps and rank in steps]
    if time := min((saved(rank, excesses, "exposed_us") for rank in timed), default=0):
        cost += f", and about {duration(time)} of its {duration(steps[timed[0]])} (estimated)"
        if time >= case.settings.of(RULE)["warn_step_share"] * steps[timed[0]]:
            severity = AT_LEAST_WARNING
    modules = (g.module for _, found in kinds for e in found for g in e.layers if g.module)
    return Finding(
        RULE,
        f"{rows[0].purpose} are gathered in {rows[0].bits} bits, but used as {used.upper()}",
        Where(tuple(dict.fromkeys(modules)), ranks=tuple(sorted(r for k in kinds for r in k[0]))),
        evidence=(
            f"rank {ranks[0]} gathers {size(sum(row.per_step(row.bytes) for row in rows))} of "
            f"{rows[0].type} a step among {rows[0].group_size} ranks",
        ),
        cost=cost,
        fix=excesses[0].fix,
        severity=severity,
        lost_us=time,
    )
