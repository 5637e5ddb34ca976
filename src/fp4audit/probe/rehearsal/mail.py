"""What a rank broadcast or sent in its turn, for the ranks whose turn comes later."""

import pickle
from collections import defaultdict, deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

_LARGEST_BYTES, _BUDGET_BYTES = 2**20, 2**28


class Mail:
    """Messages of one address, type and shape arrive in the order in which they were posted."""

    def __init__(self, folder: str | None, rank: int) -> None:
        self._folder = Path(folder) if folder else None
        self._rank, self._posted_bytes = rank, 0
        self._inboxes: dict[int, dict[object, deque[bytes]]] = {}

    def can_call_on(self, rank: int) -> bool:
        """Whether `check` could run that rank first. It makes a rank's file as its turn begins."""
        return self._folder is not None and not (self._folder / str(rank)).exists()

    def post(self, address: object, tensor: Any, *, always: bool) -> None:
        is_small = tensor.nbytes <= _LARGEST_BYTES and self._posted_bytes < _BUDGET_BYTES
        if self._folder and tensor.numel() and (always or is_small):
            self._posted_bytes += tensor.nbytes
            data = bytearray(tensor.nbytes)
            _over(data, tensor).copy_(tensor)
            with (self._folder / str(self._rank)).open("ab") as file:
                pickle.dump((_key(address, tensor), bytes(data)), file)

    def deliver(self, sender: int, address: object, tensor: Any) -> bool:
        if sender not in self._inboxes:
            self._inboxes[sender] = self._read(sender)
        if not (waiting := self._inboxes[sender].get(_key(address, tensor))):
            return False
        tensor.copy_(_over(bytearray(waiting.popleft()), tensor))
        return True

    def _read(self, sender: int) -> dict[object, deque[bytes]]:
        inbox: dict[object, deque[bytes]] = defaultdict(deque)
        if self._folder:
            # The last message is cut if its sender was ended as it wrote.
            with (
                suppress(OSError, EOFError, pickle.UnpicklingError),
                (self._folder / str(sender)).open("rb") as file,
            ):
                while True:
                    key, data = pickle.load(file)
                    inbox[key].append(data)
        return inbox


def _key(address: object, tensor: Any) -> object:
    return address, str(tensor.dtype), tuple(tensor.shape)


def _over(data: bytearray, like: Any) -> Any:
    return torch.frombuffer(data, dtype=torch.uint8).view(like.dtype).view(like.shape)
