"""Keeps a seeded sketch of each layer's gradient and weights, by which two runs are compared."""

from ..instrument import Instrument
from ..layers.owners import Layers
from ..record import Record


class Sketches(Instrument):
    def __init__(self, record: Record, layers: Layers) -> None:
        super().__init__(record)
        self._layers = layers
