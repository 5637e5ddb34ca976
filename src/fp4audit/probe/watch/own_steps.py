"""Reads the number that the job itself gives to the step which has just ended."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

_MOST_STATES = 8


def of_frameworks(counters: Iterable[Callable[[], int]]) -> int | None:
    for counter in counters:
        with suppress(Exception):  # a fork may keep it elsewhere, or the job use only its layers
            return int(counter())
    return None


def of_optimizers(optimizers: Iterable[Any], count: int) -> int | None:
    """None if they have counted only this process's steps: the weights may still be older."""
    steps = [0]
    for optimizer in optimizers:
        for state in (*optimizer.param_groups, *islice(optimizer.state.values(), _MOST_STATES)):
            with suppress(Exception):
                steps.append(int(state.get("step")))
    return max(steps) if max(steps) > count else None
