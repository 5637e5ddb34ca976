"""A compiled region as Dynamo traced it, which can be run again without the compiler.

Dynamo keeps a function's effects on Python objects out of its graph, and makes its parameters
and buffers inputs. So one graph serves all blocks of a kind, and running it changes only tensors.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from ..patching import After

# Operators that only mark the graph that they are given.
_MARKS = ("tag_activation_checkpoint", "wrap")


@dataclass
class _Listeners:
    """Set only while numbers are judged."""

    on_call: "Callable[[Program, Sequence[Any]], After | None] | None" = None
    on_gemm: Callable[[Any, bool], After | None] | None = None  # operands; are they quantized?


listeners = _Listeners()


@dataclass(eq=False)
class _Span:
    """The nodes that one call of a module ran itself, by what they take and what they give."""

    inputs: list[Any]
    outputs: list[Any]


class Program:
    """Holds none of the example tensors of the graph."""

    def __init__(self, module: Any) -> None:
        self._graph = torch.fx.Graph()
        self._calls: dict[str | None, list[Any]] = defaultdict(list)
        given = [node for node in module.graph.nodes if node.op == "placeholder"]
        self._inputs = [self._graph.placeholder(node.name) for node in given]
        self._graph.output(self._copy(module, self._inputs))

    def run(self, inputs: Sequence[Any], enter: Callable[[list[Any]], After | None]) -> Any:
        """`enter` gets the inputs of each module's call, and what it returns gets the outputs."""
        values, leaves = dict(zip(self._inputs, inputs, strict=True)), {}
        *nodes, output = list(self._graph.nodes)[len(inputs) :]
        spans = [(own, _span_of(own)) for own in self._calls.values()]
        starts, ends = ({own[end]: span for own, span in spans} for end in (0, -1))
        last_users = {each: node for node in (*nodes, output) for each in node.all_input_nodes}
        pending = iter(nodes)
        try:
            for node in pending:
                if span := starts.get(node):
                    leaves[span] = enter([values.get(each) for each in span.inputs])
                values[node] = _evaluate(node, values)
                if (span := ends.get(node)) and (leave := leaves.pop(span)):
                    leave([values.get(each) for each in span.outputs])
                for each in node.all_input_nodes:
                    if last_users[each] is node:
                        del values[each]
        finally:
            _leave_contexts(pending, values)
        return torch.fx.node.map_arg(output.args[0], values.__getitem__)

    def _copy(self, module: Any, inputs: Sequence[Any]) -> Any:
        """Add a graph's nodes to this one, and give its outputs."""
        copies: dict[Any, Any] = {}
        given = iter(inputs)
        for node in module.graph.nodes:
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op == "placeholder":
                copies[node] = next(given)
            elif node.op == "get_attr":
                copies[node] = operator.attrgetter(node.target)(module)
                if isinstance(copies[node], torch.Tensor):
                    raise NotImplementedError("a tensor of the job is no input")
            elif node.op == "call_module":
                raise NotImplementedError("a module of the job is not traced")
            elif isinstance(node.target, torch._ops.HigherOrderOperator) and (
                node.target.name() in _MARKS
            ):
                copies[node] = self._copy(args[0], args[1:])
            elif node.target is operator.getitem and isinstance(args[0], tuple | list):
                copies[node] = args[0][args[1]]
            else:
                copies[node] = self._graph.create_node(node.op, node.target, args, kwargs, "node")
                innermost = next(reversed(node.meta.get("nn_module_stack") or {}), None)
                self._calls[innermost].append(copies[node])
        return None


def _span_of(nodes: list[Any]) -> _Span:
    own = set(nodes)
    inputs = (each for node in nodes for each in node.all_input_nodes if each not in own)
    return _Span(list(dict.fromkeys(inputs)), [x for x in nodes if not own.issuperset(x.users)])


def _leave_contexts(nodes: Iterable[Any], values: dict[Any, Any]) -> None:
    """After a failure, run what is left that takes no tensor: it ends an autocast and the like."""
    for node in nodes:
        with suppress(Exception):
            if not any(isinstance(values[each], torch.Tensor) for each in node.all_input_nodes):
                values[node] = _evaluate(node, values)


def _evaluate(node: Any, values: dict[Any, Any]) -> Any:
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)
