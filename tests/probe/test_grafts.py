"""Hooks inside CUDA graphs, window after window. Constructed: a CPU has no graphs or driver."""

import gc
import itertools
import weakref
from contextlib import nullcontext
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

from torch.utils.weak import WeakIdKeyDictionary  # noqa: E402

from fp4audit.probe.graphs import driver, grafts, scratch  # noqa: E402
from fp4audit.probe.graphs.aliases import has_moved  # noqa: E402
from fp4audit.probe.instruments.gemms import Call, Placed  # noqa: E402
from fp4audit.probe.layers.owners import LINEAR, Layers  # noqa: E402
from fp4audit.probe.layers.tape import Forward  # noqa: E402
from fp4audit.probe.numerics import emulation  # noqa: E402
from fp4audit.probe.numerics.results import Results  # noqa: E402
from fp4audit.probe.operands.tap import Tap  # noqa: E402


class Graph:
    def raw_cuda_graph(self):
        return 1

    def instantiate(self):
        pass


class Device:
    """Stands for the driver. A graft's work runs once, as it is added."""

    def __init__(self, monkeypatch):
        self.nodes, self.is_capturing, self._ids = set(), False, itertools.count(1)
        fakes = {
            "place_of": lambda _: driver.Place(1, [], set()),
            "followers": lambda _: set(),
            "can_be_edited": lambda _: True,
            "add_captured": self._add,
            "make_wait": lambda *_: None,
            "remove": self.nodes.remove,
        }
        for name, fake in fakes.items():
            monkeypatch.setattr(driver, name, fake)
        stream = mock.Mock()
        monkeypatch.setattr(scratch, "in_use", nullcontext)
        monkeypatch.setattr(grafts, "is_capturing", lambda: self.is_capturing)
        monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
        monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 100 * len(self.nodes))
        self.gemms = mock.Mock(unseen=nullcontext)
        self.tap = Tap(mock.Mock(is_of_worker=False), self.gemms)
        self.grafts = self.tap.grafts
        self.grafts._on_capture = mock.Mock()

    def capture(self, work):
        self.grafts._capture_begin(graph := Graph())(None)
        self.is_capturing = True
        work()
        self.is_capturing = False
        self.grafts._capture_end(graph)(None)
        return graph

    def _add(self, _graph, _behind, _stream, work):
        work()
        self.nodes.add(node := next(self._ids))
        return node


@pytest.fixture
def device(monkeypatch):
    return Device(monkeypatch)


def test_each_window_gets_the_hooks_and_frees_samples_in_their_turn(device):
    samples, log = WeakIdKeyDictionary(), []
    brief, saved = torch.ones(2), torch.full((2,), 2.0)

    def cast(tensor):
        samples[tensor.untyped_storage()] = float(tensor[0])

    def gemm(tensor):
        log.append((samples[tensor.untyped_storage()], len(samples)))

    def forward():
        for hook, tensor in ((cast, brief), (gemm, brief), (cast, saved), (gemm, saved)):
            device.grafts.postpone(hook, tensor)(None)

    graphs = [
        device.capture(forward),
        device.capture(lambda: device.grafts.postpone(gemm, saved)(None)),
    ]
    objects = []
    for _ in range(30):
        device.grafts.room = 1e6
        for graph in 2 * graphs:
            assert device.grafts.before_replay(graph, lambda: None)
        device.grafts.remove()
        assert (log, len(samples), device.nodes) == ([(1, 1), (2, 1), (2, 1)], 0, set())
        log.clear()
        objects.append(sum(type(each) is torch.Tensor for each in gc.get_objects(0)))

    assert objects[-1] <= objects[0]
    freed = weakref.ref(graphs.pop(0))
    assert freed() is None


def test_a_parameter_that_moves_between_windows_is_noticed(device):
    weight, moved = torch.nn.Parameter(torch.ones(2)), []
    graph = device.capture(
        lambda: device.grafts.postpone(lambda x: moved.append(has_moved(x)), weight)(None)
    )

    for memory in (weight.data, torch.ones(2)):
        weight.data = memory
        device.grafts.room = 1e6
        device.grafts.before_replay(graph, lambda: None)
        device.grafts.remove()

    assert moved == [False, True]


def test_forward_graphs_are_left_alone_once_the_room_is_taken(device):
    graphs = [device.capture(lambda: device.grafts.postpone(lambda: None)) for _ in range(5)]
    device.grafts.room = 250

    grafted = [device.grafts.before_replay(graph, lambda: None) for graph in graphs[:4]]
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: grafted.append(device.grafts.before_replay(graphs[4], lambda: None)))
    x.sum().backward()

    assert grafted == [True, True, False, False, True]
    assert device.grafts.has_skipped


@pytest.mark.parametrize(
    ("backend", "room", "seen", "withheld"),
    [("te", 1e6, 5, 0), ("te", 0, 2, 3), ("torch", 1e6, 0, 5)],
)
def test_each_replay_counts_as_seen_or_withheld(device, backend, room, seen, withheld):
    tap, layer = device.tap, Layers().get(LINEAR, None, "", 8, 8)
    results, key = Results(mock.Mock(), tap), (layer, "fprop")
    call = Call(backend, 8, 8, 8, "fp8", "e4m3 x e4m3")
    device.gemms.thread.latest = Placed(call, Forward(layer, 8, 8, 8, None, None), "fprop")
    graphs = [device.capture(lambda: tap.around(lambda _: None, tuple)(None)) for _ in range(2)]

    for _ in range(2):
        tap.attach(mock.Mock(is_traced=False), None)
        tap.connect(mock.Mock(before_gemm=lambda *_: results.see(key)), [])
        tap.grafts.room = room
        for number in (0, 0, 1, 1, 1):
            tap._before_replay(graphs[number])

        assert (results.calls(key), tap.withheld[key]) == (seen, withheld)
        tap.detach()
        results.clear()


def test_the_hadamard_matrix_is_made_outside_a_graft(monkeypatch):
    monkeypatch.setattr(scratch._State, "job_stream", "the job's")
    monkeypatch.setattr(scratch._State, "held", [])
    monkeypatch.setattr(torch.cuda, "stream", turn_to := mock.MagicMock())
    emulation._hadamard_matrix.cache_clear()

    emulation.hadamard(torch.ones(1, 16), inverse=True)

    turn_to.assert_called_once_with("the job's")
