"""The calls of CUDA's driver that edit a graph, which torch lacks. Handles are integers."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

_NON_BLOCKING, _RELAXED = 1, 2
_ALLOCATES, _FREES = 10, 11  # types of nodes


class Place(NamedTuple):
    """A moment in a capture."""

    graph: int
    behind: list[int]  # the nodes that the stream's next one waits for
    older: set[int]  # the nodes that followed those already, on other streams


class DriverError(RuntimeError):
    pass


def new_stream() -> int:
    _call("cuStreamCreate", byref(stream := c_void_p()), _NON_BLOCKING)
    return stream.value or 0


def place_of(stream: int) -> Place:
    graph, nodes, edges, count = c_void_p(), POINTER(c_void_p)(), c_void_p(), c_size_t()
    outputs = map(byref, (c_int(), c_uint64(), graph, nodes, edges, count))
    _call("cuStreamGetCaptureInfo_v3", c_void_p(stream), *outputs)
    place = Place(graph.value or 0, nodes[: count.value], set())
    return place._replace(older=followers(place))


def followers(place: Place) -> set[int]:
    """The nodes that were captured next."""
    found = set() if place.behind else set(_listed("cuGraphGetRootNodes", place.graph))
    for node in place.behind:
        found.update(_listed("cuGraphNodeGetDependentNodes_v2", node, with_edges=True))
    return found - place.older


def can_be_edited(graph: int) -> bool:
    """Nodes cannot be removed again from a graph that allocates memory."""
    kind = c_int()
    for node in _listed("cuGraphGetNodes", graph):
        _call("cuGraphNodeGetType", c_void_p(node), byref(kind))
        if kind.value in (_ALLOCATES, _FREES):
            return False
    return True


def add_captured(
    graph: int, behind: Sequence[int], stream: int, work: Callable[[], object]
) -> int | None:
    """Add what `work` launches on this stream as one node, unless it launches nothing."""
    child, node = c_void_p(), c_void_p()
    _call("cuStreamBeginCapture_v2", c_void_p(stream), _RELAXED)
    try:
        work()
    finally:
        _call("cuStreamEndCapture", c_void_p(stream), byref(child))
    if _listed("cuGraphGetRootNodes", child.value or 0):
        after = _array(behind), c_size_t(len(behind))
        _call("cuGraphAddChildGraphNode", byref(node), c_void_p(graph), *after, child)
    _call("cuGraphDestroy", child)
    return node.value


def make_wait(graph: int, nodes: Sequence[int], awaited: int) -> None:
    if nodes:
        edges = _array([awaited] * len(nodes)), _array(nodes), None, c_size_t(len(nodes))
        _call("cuGraphAddDependencies_v2", c_void_p(graph), *edges)


def remove(node: int) -> None:
    _call("cuGraphDestroyNode", c_void_p(node))


def _listed(function: str, handle: int, *, with_edges: bool = False) -> list[int]:
    count = c_size_t()
    _call(function, c_void_p(handle), None, *[None] * with_edges, byref(count))
    nodes, edges = (c_void_p * count.value)(), (c_uint64 * count.value)()
    if count.value:
        _call(function, c_void_p(handle), nodes, *[edges] * with_edges, byref(count))
    return list(nodes)


def _array(nodes: Sequence[int]) -> Any:
    return (c_void_p * len(nodes))(*nodes) if nodes else None


def _call(function: str, *arguments: Any) -> None:
    if error := getattr(_library(), function)(*arguments):
        raise DriverError(f"{function} gave CUDA error {error}")


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
