"""How much memory the probe allows itself. The GPU's figures are imitated."""

import pytest

torch = pytest.importorskip("torch")

from fp4audit.probe.numerics import memory  # noqa: E402

GIB = 2**30


@pytest.mark.parametrize(("peak", "for_graphs"), [(40, 10), (75, 2.5), (79, 0)])
def test_graphs_get_a_quarter_of_what_is_spare_and_nothing_of_a_full_card(
    monkeypatch, peak, for_graphs
):
    readings = {
        "is_initialized": True,
        "mem_get_info": ((80 - peak) * GIB, 80 * GIB),
        "get_per_process_memory_fraction": 1.0,
        "memory_reserved": peak * GIB,
        "max_memory_allocated": peak * GIB,
    }
    for name, value in readings.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)

    room = memory.room_for_graphs(memory.room_for_samples())

    assert room / GIB == pytest.approx(for_graphs, abs=0.01)
