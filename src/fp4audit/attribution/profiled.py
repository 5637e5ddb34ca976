"""The steps and the collectives that torch.profiler marks in a trace made without the probe."""

import re
from functools import cached_property

import numpy as np

from fp4audit.attribution.purposes import operation_in
from fp4audit.attribution.ranges import parents
from fp4audit.attribution.traffic import Flow
from fp4audit.data import load_rules
from fp4audit.probe.events import SMALL_BYTES, Collective
from fp4audit.readers.trace import ABSENT, COLLECTIVE, Column, Trace

_STEP = re.compile(r"ProfilerStep#(\d{1,9})")
# FSDP2 names the module that it serves: "FSDP::all_gather (layers.3)".
_SERVED = re.compile(r"FSDP::(?:all_gather|post_backward_reduce) \(([\w.]+)[^)]*\)")
_ONE_GATHER = re.compile(r"_c10d_functional::all_gather_into_tensor(?:_out)?")
# The traits of rules/collectives.toml that a range around a collective shows.
_TRAITS = {
    "backward": re.compile(r"autograd::engine"),
    "optimizer": re.compile(r"Optimizer\.step"),
    "module": re.compile(r"nn\.Module: |CompiledFunction|_\w*(?:Linear|MLP)$|.*Parallel\.forward"),
}


class Profiled:
    def __init__(self, trace: Trace) -> None:
        self._names, self._ranges = trace.range_names, trace.ranges
        self._steps, self._collectives = map(self._matching, (_STEP, COLLECTIVE))

    def steps(self, pid: int) -> dict[int, tuple[int, int]]:
        """When each step of a process began and ended, on the host."""
        ranges = self._ranges
        return {
            int(match[1]): (int(ranges.start[at]), int(ranges.end[at]))
            for at, match in self._steps.items()
            if ranges.process[at] == pid
        }

    def flows(self, pid: int) -> tuple[list[Flow], dict[int, list[Flow]]]:
        """A process's collectives, and the one that each of its ranges carries."""
        flows: dict[tuple[str, ...], Flow | None] = {}
        carried = {}
        for at, match in self._collectives.items():
            if self._ranges.process[at] == pid:
                key = (match[0], *(around := self._around(at)))
                if key not in flows:
                    flows[key] = _flow(match, around)
                if flow := flows[key]:
                    flow.calls += 1
                    flow.bytes += int(match["elements"]) * flow.call.bits // 8
                    carried[at] = [flow]
        return [flow for flow in flows.values() if flow], carried

    def _matching(self, pattern: re.Pattern[str]) -> dict[int, re.Match[str]]:
        matches = {n: m for n, name in enumerate(self._names) if (m := pattern.fullmatch(name))}
        found = (
            np.flatnonzero(np.isin(self._ranges.name, list(matches))).tolist() if matches else []
        )
        return {at: matches[self._ranges.name[at]] for at in found}

    def _around(self, at: int) -> list[str]:
        """The names of the ranges that enclose one, from the innermost."""
        names = []
        while (at := self._parents[at]) != ABSENT:
            names.append(self._names[self._ranges.name[at]])
        return [name for name in names if not _STEP.fullmatch(name)]

    @cached_property
    def _parents(self) -> Column:
        return parents(self._ranges, np.ones(len(self._ranges), dtype=bool))


def _flow(match: re.Match[str], around: list[str]) -> Flow | None:
    """Describes a collective. A wait, a group of one or an unknown type gives None."""
    op, known = operation_in(match["name"]), load_rules("collectives")["types"].get(match["type"])
    if not (op and known and int(match["size"]) > 1):
        return None
    type_, bits = known
    # A batch is given its first tensor's type, and one of gathers may hold data beside its scales.
    is_batch = "coalesced" in match["name"] and not any(map(_ONE_GATHER.fullmatch, around))
    if op == "all_gather" and is_batch:
        return None
    module = next((served[1] for name in around if (served := _SERVED.match(name))), None)
    traits = [trait for trait, pattern in _TRAITS.items() if any(map(pattern.match, around))]
    holds = {
        "small": int(match["elements"]) * bits < 8 * SMALL_BYTES,
        "owned": bool(module),
        "uneven": match["name"].endswith("allv"),
    }
    traits += [trait for trait in holds if holds[trait]]
    size, group = int(match["size"]), match["group"]
    return Flow(Collective(0, op, type_, bits, size, group, True, None, around, traits), module)
