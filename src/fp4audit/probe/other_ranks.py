"""Keeps a rank in step with those of other nodes and tasks, through torch.distributed's store."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

# A rank that has not come by then may be waiting for this one, in a collective that could time out.
_COMING_S = 20
_LONGEST_PAUSE_S = 900


class World(NamedTuple):
    store: Any
    size: int

    def enter(self, stage: str) -> None:
        self.store.add(f"fp4audit/{stage}", 1)

    def entered(self, stage: str) -> int:
        return int(self.store.add(f"fp4audit/{stage}", 0))

    def meet(self, stage: str, timeout_s: float) -> bool:
        """Wait for all ranks to enter a stage. False if they do not."""
        self.enter(stage)
        return self.wait_until(lambda: self.entered(stage) >= self.size, timeout_s)

    def agreed(self, key: str, wanted: int) -> int:
        """What the first rank to ask wanted."""
        return int(self.store.compare_set(f"fp4audit/{key}", "", str(wanted)))

    @property
    def poll_s(self) -> float:
        """One server answers all ranks. Its own `wait` would log each timeout as an error."""
        return min(max(self.size / 4000, 0.005), 0.25)

    def wait_until(self, condition: Callable[[], bool], timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        while not condition():
            if time.monotonic() > deadline:
                return False
            time.sleep(self.poll_s)
        return True


def world() -> World | None:
    """None without a process group of several ranks."""
    with suppress(Exception):
        distributed = sys.modules["torch"].distributed
        if (size := distributed.get_world_size()) > 1:
            return World(distributed.distributed_c10d._get_default_store(), size)
    return None


@contextmanager
def pausing_together(ranks: World | None) -> Iterator[None]:
    """After a pause that all ranks make, wait for the slowest here, where nothing times out."""
    began = time.monotonic()
    with suppress(Exception):
        if ranks:
            ranks.enter("paused")
    try:
        yield
    finally:
        with suppress(Exception):
            if ranks:
                _wait_for_the_slowest(ranks, began)


def _wait_for_the_slowest(ranks: World, began: float) -> None:
    def may_go_on() -> bool:
        resumed, is_late = ranks.entered("resumed"), time.monotonic() > began + _COMING_S
        return resumed >= (ranks.entered("paused") if is_late else ranks.size)

    ranks.enter("resumed")
    ranks.wait_until(may_go_on, _LONGEST_PAUSE_S)
