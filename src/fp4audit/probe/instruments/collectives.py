"""Counts each collective's calls and bytes, and gives it a range in the trace."""

import sys
import threading
from collections import defaultdict
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from ..boundaries import is_capturing
from ..events import COMMUNICATOR, Collective, Traffic
from ..instrument import Instrument, Step
from ..labels import label
from ..layers.callers import callers
from ..patching import After
from ..profilers import Profiler
from ..record import Record
from .gemms import Gemms
from .tally import Tally

_OUTERMOST = ("_call_impl", "_engine_run_backward", "custom_backward")
_MOST_FRAMES = 24


class Load(NamedTuple):
    """A whole tensor that travels: gathered, or not yet scattered."""

    dtype: Any
    bytes: int
    on_gpu: bool
    traits: tuple[str, ...]


class _Thread(threading.local):
    owner: Any = None  # the module whose weights or gradients a framework says are travelling


class Collectives(Instrument):
    def __init__(
        self, record: Record, profiler: Profiler, gemms: Gemms, frameworks: list[str]
    ) -> None:
        super().__init__(record)
        self.is_recording = False
        # Only their functions are recorded: names in a user's code stay private, and prove nothing.
        self._libraries = (
            "torch",
            "transformer_engine",
            *(x.partition(".")[0] for x in frameworks),
        )
        self.thread = _Thread()
        self._profiler, self._gemms = profiler, gemms
        self._sites: dict[tuple[object, ...], int] = {}
        self._names: dict[int, tuple[CodeType, str | None]] = {}
        self._sent: Tally[tuple[int, int]] = Tally(self.hooks)  # each site, with its bytes

    def begin(self) -> None:
        self.is_recording = True

    def open(self, op: str, loads: list[Load], group: Any, traits: list[str]) -> After:
        node = torch._C._current_autograd_node()
        layer, place = self._place(node)
        names = (*self._callers(), *([f"autograd {node.name()}"] if node else []))
        context = (op, group.size(), _stride(group), getattr(group, "group_desc", ""), layer, names)
        sites, is_captured = [], is_capturing()
        for load in loads:
            key = (*context, load.dtype, load.on_gpu, (*place, *traits, *load.traits))
            if (site := self._sites.get(key)) is None:
                site = self._sites[key] = len(self._sites)
                self.record.write(_described(site, *key))
            self._sent.add((site, load.bytes), is_captured)
            sites.append(site)
        first, *others = dict.fromkeys(sites)
        self._profiler.push(label("collective", first, others))
        return lambda _result: self._profiler.pop()

    def end_step(self, step: Step) -> None:
        self._sent.end_step(step.number)

    def flush(self) -> None:
        for step, sent in self._sent.take():
            sizes = defaultdict(list)
            for site, size in sent:
                sizes[site].append(size)
            self.record.write(Traffic(step, {s: (len(z), sum(z)) for s, z in sizes.items()}))

    def _place(self, node: Any) -> tuple[int | None, list[str]]:
        """The layer's id, and the traits that tell where in the step this is."""
        gemms, owner = self._gemms, self.thread.owner
        module = callers(up_to_module=True).module if owner is None else owner
        traits = {
            "owned": owner is not None,
            "module": module is not None,
            "backward": torch._C._current_graph_task_id() != -1,
            "cast": gemms.thread.in_range,
            "shard": node is not None and _redistributes_a_parameter(node),
        }
        if module is None and node is not None:
            owners = {each.layer.owner() for each in gemms.tape.of_node(node, only_inside=True)}
            module = owners.pop() if len(owners) == 1 else None
        layer = None if module is None else gemms.layers.get(COMMUNICATOR, module, "", 0, 0).id
        return layer, [trait for trait, holds in traits.items() if holds]

    def _callers(self) -> list[str]:
        """The libraries' functions up to the innermost module, or to the backward pass's start."""
        names = []
        frame: FrameType | None = sys._getframe(1)
        for _ in range(_MOST_FRAMES):
            if frame is None or (code := frame.f_code).co_name in _OUTERMOST:
                break
            if (known := self._names.get(id(code))) is None:
                module = str(frame.f_globals.get("__name__"))
                name = f"{module}.{code.co_name}" if module.startswith(self._libraries) else None
                known = self._names[id(code)] = (code, name)
            if known[1]:
                names.append(known[1])
            frame = frame.f_back
        return names


def _redistributes_a_parameter(node: Any) -> bool:
    return node.name() == "RedistributeBackward" and isinstance(
        getattr(node.next_functions[0][0], "variable", None), torch.nn.Parameter
    )


def _stride(group: Any) -> int | None:
    ranks = iter(torch.distributed.distributed_c10d._world.pg_group_ranks.get(group, ()))
    return abs(next(ranks, 0) - next(ranks, 0)) or None


def _described(site: int, *key: Any) -> Collective:
    op, size, stride, group, layer, names, dtype, on_gpu, traits = key
    type_ = str(dtype).removeprefix("torch.")
    bits = 4 if type_.endswith("_x2") else 8 * dtype.itemsize
    return Collective(
        site, op, type_, bits, size, group, on_gpu, layer, [*names], [*traits], stride
    )
