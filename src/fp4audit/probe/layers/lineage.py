"""Tells a weight from an activation by its autograd history."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch

# A transpose, a cast and an all-gather may lie between a parameter and its GEMM.
_LONGEST_VIEW_CHAIN = 4
_MOST_NODES = 32
# What is done to weights before use: joining, masking, scaling, casting.
_REWORKS_WEIGHTS = re.compile(
    r"(T|Transpose|Permute|View|UnsafeView|ReshapeAlias|Expand|Alias|Clone|ToCopy"
    r"|Cat|Stack|Slice|Select|Split|SplitWithSizes|Add|Sub|Mul|Div)Backward\d"
)


def leaf_of(tensor: Any) -> Any:
    """The tensor that this is a view or a cast of, or else itself."""
    node = tensor.grad_fn
    for _ in range(_LONGEST_VIEW_CHAIN):
        if node is None or len(node.next_functions) != 1:
            break
        node = node.next_functions[0][0]
        if hasattr(node, "variable"):
            return node.variable
    return tensor if tensor._base is None else tensor._base


def is_made_of_weights(tensor: Any) -> bool:
    """Whether this was put together from weight matrices, as a fused or masked weight is."""
    pending, has_matrix = [tensor.grad_fn], False
    for _ in range(_MOST_NODES):
        if not pending:
            return has_matrix
        node = pending.pop()
        if hasattr(node, "variable"):
            has_matrix |= isinstance(node.variable, torch.nn.Parameter) and node.variable.dim() > 1
        elif node is not None and _REWORKS_WEIGHTS.fullmatch(node.name()):
            pending += [before for before, _ in node.next_functions if before is not None]
        else:
            return False
    return False


def nodes_behind(outputs: Iterable[Any]) -> Iterator[Any]:
    """Each autograd node that a backward pass from these goes through."""
    pending, visited = [getattr(output, "grad_fn", None) for output in outputs], set()
    while pending:
        if (node := pending.pop()) is not None and node not in visited:
            visited.add(node)
            pending += [before for before, _ in node.next_functions]
            yield node


def class_count(loss: Any) -> int | None:
    """The number of classes, if this loss was made of a softmax a few operations ago."""
    pending = [loss.grad_fn]
    for node in itertools.islice(filter(None, pending), _MOST_NODES):
        if node.name().startswith("NllLossBackward") and (before := node.next_functions[0][0]):
            return int(before._input_metadata[0].shape[-1])
        pending += [before for before, _ in node.next_functions]
    return None
