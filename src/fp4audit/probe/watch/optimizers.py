"""Notices optimizers that step only now and then, whose layers a look of one step would miss."""

# A look is taken again in so many steps at most.
_MOST_WAITS = 10


class Optimizers:
    def __init__(self) -> None:
        self._stepped: set[int] = set()
        self._awaited: set[int] = set()
        self._missed: set[int] = set()
        self._waits = 0

    def note_step(self, optimizer: object) -> None:
        self._stepped.add(id(optimizer))

    def forget_steps(self) -> None:
        self._stepped = set()

    def begin_look(self) -> None:
        self._awaited |= self._stepped
        self._stepped = set()

    def end_look(self) -> tuple[bool, bool]:
        """Whether to look again, and whether one has eluded this look and the one before."""
        self._awaited -= self._stepped
        self._stepped = set()
        if self._awaited and self._waits < _MOST_WAITS:
            self._waits += 1
            return True, False
        # One that was missed only once may have stopped for good.
        eludes = bool(self._awaited & self._missed)
        self._missed, self._awaited, self._waits = self._awaited, set(), 0
        return False, eludes
