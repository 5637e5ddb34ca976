"""Constructed: the names of torchtitan 0.4."""

from abc import ABC


class BaseCheckpointManager(ABC):  # noqa: B024
    def _should_save(self, curr_step, last_step=False):
        return last_step or curr_step % 5 == 0

    def save(self, curr_step, last_step=False):
        if self._should_save(curr_step, last_step):
            print("WROTE titan 0.4", flush=True)
