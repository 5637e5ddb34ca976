"""Rules out a pass where a framework is loaded whose settings the probe cannot find."""

from collections.abc import Sequence

from ..adapter import Adapter
from ..instrument import Instrument
from ..record import Record


class BlindSpots(Instrument):
    def __init__(self, record: Record, frameworks: Sequence[Adapter]) -> None:
        super().__init__(record)
        self._frameworks = frameworks

    def flush(self) -> None:
        for framework in self._frameworks:
            for message in framework.blind_spots():
                self.record.problem(message)
