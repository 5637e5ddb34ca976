"""The sketches of a rank's gradients and weights."""

from fp4audit.audit.model import Layer, Sketch
from fp4audit.probe import events
from fp4audit.readers.run_folder import ProcessRecord


def sketches(record: ProcessRecord, layers: dict[int, Layer]) -> list[Sketch]:
    """Those of start-up are left out."""
    return [
        Sketch(record.rank, layer.module, step, each.gradient, each.weights, each.data)
        for each in record.of(events.Sketch)
        if (layer := layers.get(each.layer)) and (step := record.as_counted(each.step)) > 0
    ]
