"""The sketches of a rank's gradients and weights."""

from fp4audit.audit.model import Layer, Sketch
from fp4audit.probe import events
from fp4audit.readers.run_folder import ProcessRecord


def sketches(record: ProcessRecord, layers: dict[int, Layer]) -> list[Sketch]:
    return [
        Sketch(record.rank, layer.module, each.step, each.gradient, each.weights, each.data)
        for each in record.of(events.Sketch)
        if (layer := layers.get(each.layer))
    ]
