"""Keeps a seeded sketch of each layer's gradient and weights, by which two runs are compared.

A sketch is a few sums, each of many values from random places and with random signs. It keeps
lengths and angles, and is far too short to be solved for the values. It is written as its kind, a
scale and the scaled sums in base64. compare/sketches.py reads that.
"""

import array
import base64
import math
from typing import Any

import torch

from .. import events
from ..instrument import Instrument, Step, Window
from ..layers.masters import find_masters
from ..layers.owners import Layer, Layers
from ..layers.weights import gradient_of, local, weights_of
from ..numerics.samples import is_readable
from ..record import Record
from .batches import Batches
from .gemms import Gemms
from .process import rank_and_world_size

# Audits can be compared only while these stay the same.
_SEED = 0
_GRADIENT_VALUES, _GRADIENT_SUMS = 1 << 15, 128
_WEIGHT_VALUES, _WEIGHT_SUMS = 1 << 13, 32
_MOST_RANKS = 16
# The sums would give away too much of a smaller matrix.
_FEWEST_VALUES = 4096


class Sketches(Instrument):
    """Looks in the first step, where two runs' weights still agree, and in the inspected one."""

    def __init__(self, record: Record, layers: Layers) -> None:
        super().__init__(record)
        self._layers = layers
        self._batches = Batches()
        self._unwritten: list[events.Sketch] = []
        self._is_inspecting = False
        self._warmup = 0
        self.hooks.observe(Gemms, "forward", self._look)
        # A script may call its embedding and its blocks one by one.
        self.hooks.observe_operator(torch.ops.aten.embedding.default, self._before_embedding)

    def attach(self, window: Window, step: Step) -> None:
        self._is_inspecting, self._warmup = window.phase == events.INSPECTED, window.warmup
        self._batches = Batches()

    def before_update(self, step: Step, optimizer: Any) -> None:
        rank, world_size = rank_and_world_size()
        # Ranks at even distances meet each stage of a pipeline.
        is_chosen = rank % math.ceil(world_size / _MOST_RANKS) == 0 and not self.record.is_rehearsal
        if not (is_chosen and (self._is_inspecting or step.count == 1 <= self._warmup)):
            return
        layers = self._layers.linear()
        try:
            data = self._batches.digest(m for root in self._layers.roots() for m in root.modules())
            with torch.no_grad():
                sketcher = _Sketcher(optimizer, layers)
                # Of several optimizers, the last to step has the gradients of this step's data.
                self._unwritten = [
                    events.Sketch(layer.id, step.number, *both, data)
                    for layer in layers
                    if (both := sketcher.of(layer))
                ]
        except Exception as error:  # each kind of quantized tensor refuses in its own way
            self.record.note("The gradients could not be sketched for `compare`", error)

    def end_step(self, step: Step) -> None:
        for sketch in self._unwritten:
            self.record.write(sketch)
        self._unwritten, self._batches = [], Batches()
        # Until the warm-up ends, the count may begin again. The steps after it are timed.
        if not self._is_inspecting and step.count >= self._warmup:
            self.hooks.undo()

    def _look(self, *_: Any, **__: Any) -> None:
        self._batches.look()

    def _before_embedding(self, _keys: Any, _weight: Any, indices: Any, *_: Any, **__: Any) -> None:
        if type(indices) is torch.Tensor and not indices.is_meta:
            self._batches.look()


class _Sketcher:
    def __init__(self, optimizer: Any, layers: list[Layer]) -> None:
        # A generator of its own leaves the job's alone, and on the CPU it is the same everywhere.
        generator = torch.Generator().manual_seed(_SEED)
        draws = torch.randint(1 << 40, (2, _GRADIENT_VALUES), generator=generator, device="cpu")
        self._draws = {draws.device: (draws[0], (draws[1] % 2 * 2 - 1).float())}
        parts = getattr(optimizer, "chained_optimizers", [optimizer])
        self._distributed = [each for each in parts if hasattr(each, "model_param_gbuf_map")]
        is_plain = isinstance(optimizer, torch.optim.Optimizer)
        weights = {id(each): each for layer in layers for each in weights_of(layer)}
        self._masters = find_masters([*weights.values()], [optimizer] if is_plain else [])

    def of(self, layer: Layer) -> tuple[str, str] | None:
        """The sketches of a layer's gradient and of its weights, if both can be read."""
        weights = [each for each in weights_of(layer) if each.requires_grad]
        gradients = list(map(self._gradient, weights))
        if not (weights and all(map(is_readable, gradients))):
            return None
        values, is_quantized = _first_matrix(weights[0])
        if gradients[0].numel() < _FEWEST_VALUES or not is_readable(values):
            return None
        # Two sketches can be compared only if they are of the same places.
        shape = "x".join(map(str, (len(gradients), *gradients[0].shape)))
        sums = self._sums(self._sample(gradients, _GRADIENT_VALUES), _GRADIENT_SUMS)
        gradient = _encoded(shape + self._reduced_parts(weights), sums, "b")
        kind = "quantized" if is_quantized else "plain"
        return gradient, _encoded(kind, self._weight_sums(values), "h")

    def _gradient(self, weight: Any) -> Any:
        master = self._masters.get(id(weight))
        if master and master.tensor.shape == weight.shape and master.tensor.grad is not None:
            return local(master.tensor.grad)
        return gradient_of(weight)

    def _reduced_parts(self, weights: list[Any]) -> str:
        """Megatron's distributed optimizer reduces only this rank's part of main_grad."""
        size = weights[0].numel()
        parts = [
            (position * size + part.start, position * size + part.end)
            for position, weight in enumerate(weights)
            for each in self._distributed
            if weight in each.model_param_gbuf_map
            for part in [each._get_model_param_range_map(weight)["param"]]
        ]
        owned = sum(end - start for start, end in parts)
        if not self._distributed or owned == size * len(weights):
            return ""
        return f"@{parts[0][0] if parts else 0}+{owned}"

    def _weight_sums(self, matrix: Any) -> list[float]:
        # A weight in FP32 is the same as its copy in BF16.
        return self._sums(self._sample([matrix], _WEIGHT_VALUES).bfloat16(), _WEIGHT_SUMS)

    def _sample(self, tensors: list[Any], count: int) -> Any:
        shares = self._on(tensors[0].device)[0][:count].tensor_split(len(tensors))
        pairs = zip(tensors, shares, strict=True)
        return torch.cat([each.detach().take(draws % each.numel()) for each, draws in pairs])

    def _sums(self, sample: Any, count: int) -> list[float]:
        signs = self._on(sample.device)[1][: len(sample)]
        return list((sample.float() * signs).view(-1, count).sum(0).tolist())

    def _on(self, device: Any) -> tuple[Any, Any]:
        if device not in self._draws:
            places, signs = self._draws[torch.device("cpu")]
            self._draws[device] = places.to(device), signs.to(device)
        return self._draws[device]


def _first_matrix(weight: Any) -> tuple[Any, bool]:
    """The values of a weight, or of its first expert, and whether they were quantized."""
    weight = local(weight)
    if hasattr(weight, "split_into_quantized_tensors"):
        weight = (weight.quantized_tensors or weight.split_into_quantized_tensors())[0]
    if is_quantized := type(weight).__module__.startswith("transformer_engine"):
        weight = weight.dequantize(dtype=torch.bfloat16)
    elif not is_readable(weight):  # torchao wraps a weight, and keeps its precision
        weight = getattr(weight, "_tensor", getattr(weight, "_data", None))
    return weight[0] if is_readable(weight) and weight.dim() > 2 else weight, is_quantized


def _encoded(kind: str, sums: list[float], typecode: str) -> str:
    numbers, is_finite = array.array(typecode), all(map(math.isfinite, sums))
    scale = max(map(abs, sums)) / (2 ** (8 * numbers.itemsize - 1) - 1) if is_finite else math.nan
    numbers.extend(round(each / scale) if scale > 0 else 0 for each in sums)
    return f"{kind} {scale:.6g} {base64.b64encode(numbers).decode()}"
