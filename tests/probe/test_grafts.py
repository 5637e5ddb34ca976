"""How much memory the look inside graphs may keep. Constructed: a CPU has no graphs."""

from unittest import mock

import pytest

torch = pytest.importorskip("torch")

from fp4audit.probe.graphs.grafts import Grafts  # noqa: E402


def test_forward_graphs_are_left_alone_once_the_room_is_taken(monkeypatch):
    grafts, graphs, grafted = Grafts(mock.Mock()), [mock.Mock() for _ in range(5)], []
    grafts._waiting.update(dict.fromkeys(graphs, ("a point",)))
    grafts.room = 150
    monkeypatch.setattr(grafts, "_graft", lambda graph, *_: grafted.append(graph))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 100 * len(grafted))

    for graph in graphs[:4]:
        grafts.before_replay(graph, None)
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: grafts.before_replay(graphs[4], None))
    x.sum().backward()

    assert grafted == [graphs[0], graphs[1], graphs[4]]
    assert grafts.has_skipped
