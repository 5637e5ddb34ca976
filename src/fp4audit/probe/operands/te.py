"""The operands of Transformer Engine's GEMMs, and what each quantized one was made from."""

import functools
import itertools
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..backends.te_storage import is_grouped_tensor, is_quantized, read_operand, storage_of
from ..graphs import scratch
from ..graphs.aliases import has_moved, identity_of
from ..hooks import Hooks
from ..layers.callers import callers
from ..numerics.emulation import Scheme
from ..numerics.samples import (
    GRADIENT,
    INPUT,
    WEIGHT,
    Sample,
    UnseenError,
    as_matrix,
    sample_of,
    sample_of_first_expert,
    sample_of_result,
)
from ..patching import FAILED, After, Before

_TE = "transformer_engine.pytorch"
# Norms, activations and their gradients, which quantize in the same kernel.
_FUSED = re.compile(r"(layer|rms)norm_fwd|(?!scaled_|group_)\w*lu")
# Transposing, swizzling and gathering replace some of a tensor's buffers, but never all.
_BUFFERS = ["_data", "_rowwise_data", "_columnwise_data", "_transpose"]
_BUFFERS += ["_scale_inv", "_rowwise_scale_inv", "_columnwise_scale_inv", "_amax_columnwise"]
_BUFFERS += ["rowwise_data", "columnwise_data"]  # a grouped tensor's
_MOST_GROUPS = 4
# The extension's positional arguments.
_GEMM = "a transpose_a b transpose_b out quantizer _ bias _ gelu _ grad _ _ accumulate split"
_GROUPED = "a transpose_a b transpose_b out _ sizes bias _ single gelu grad _ _ accumulate split"


class Product(NamedTuple):
    """One GEMM, or one group of a grouped one. `right` is the weight, but in Wgrad the input."""

    left: Any
    right: Any
    bias: Any
    group: int | None = None


class TeGemm(NamedTuple):
    given: dict[str, Any]  # its arguments, by name
    products: list[Product]
    args: Sequence[Any] = ()

    @classmethod
    def dense(cls, args: Sequence[Any], options: dict[str, Any]) -> "TeGemm":
        given = dict(zip(_GEMM.split(), args, strict=False)) | options
        return cls(given, [Product(given["b"], given["a"], given["bias"])], args)

    @classmethod
    def grouped(cls, args: Sequence[Any], options: dict[str, Any]) -> "TeGemm":
        given = dict(zip(_GROUPED.split(), args, strict=False)) | options
        groups = enumerate(zip(given["b"], given["a"], given["bias"], strict=True))
        return cls(given, [Product(*parts, group) for group, parts in groups])

    @classmethod
    def of_first_expert(cls, given: dict[str, Any]) -> "TeGemm":
        """In grouped tensors, whose sizes lie on the device, only that one's place is known."""
        right, out = (x[0] if isinstance(x, list) else x for x in (given["A"], given["out"]))
        options = dict.fromkeys(("sizes", "single", "gelu", "grad")) | {
            "out": [out],
            "transpose_a": given.get("layout", "TN") == "TN",
            "accumulate": given.get("accumulate"),
            "split": given.get("use_split_accumulator"),
        }
        return cls(options, [Product(given["B"], right, given.get("bias"), 0)])

    @property
    def is_grouped(self) -> bool:
        return "sizes" in self.given

    @property
    def sizes(self) -> list[int]:
        """The tokens of each group."""
        return [read_operand(each.left).rows for each in self.products]

    @property
    def reduces(self) -> bool:
        """Whether it sums its result over ranks, so that its own is never seen."""
        is_overlapped = self.given.get("comm_overlap") is not None
        is_reduction = getattr(self.given.get("comm_type"), "name", None) == "RS"
        return is_overlapped and is_reduction and not self.given.get("bulk_overlap")

    def alone(self) -> Any:
        """The result of the same GEMM, run again with no communication and in high precision."""
        extension = sys.modules["transformer_engine_torch"]
        args = *self.args[:4], None, None, extension.DType.kBFloat16, *self.args[7:]
        return extension.generic_gemm(*args)

    def output(self, product: Product, result: Any = None) -> Any:
        """Where a product is written. Only the result tells, if the GEMM was given no place."""
        out = self.given["out"]
        if product.group is None:
            return out if result is None else result[0]
        if not self.given["single"]:
            return first_member(out[product.group])
        return as_matrix(out[0]).split(self.sizes)[product.group]


class Originals:
    """Keeps each original, whole or as a `Sample`, while the cast or its memory lives."""

    def __init__(self, quietly: Callable[..., Any], pass_on: Callable[..., After | None]) -> None:
        self.are_whole = False
        self._quietly, self._pass_on = quietly, pass_on
        self._kept = WeakIdKeyDictionary()
        self._in_scratch: list[weakref.ref[Any]] = []

    def observe(self, hooks: Hooks) -> None:
        def observe(owner: Any, name: str, before: Before) -> None:
            seeded = functools.partial(self._with_seed, before)
            hooks.observe(owner, name, seeded, optional=True, everywhere=True)

        extension = sys.modules["transformer_engine_torch"]
        observe(extension, "quantize", self._cast)
        observe(extension, "bgrad_quantize", self._cast)
        observe(extension, "split_quantize", self._split)
        observe(extension, "group_quantize", self._cast_groups)
        observe(extension, "bgrad_group_quantize", self._cast_groups)
        unfused = {name: f for name, f in vars(extension).items() if _FUSED.fullmatch(name)}
        for name in unfused:
            plain = unfused[name.removeprefix("dbias_")]
            observe(extension, name, functools.partial(self._fused, plain))
        if fused := sys.modules.get(f"{_TE}.ops.fused.backward_activation_bias"):
            hooks.observe(fused.BackwardActivationBias, "fuser_backward", _look_up_again)
        observe(sys.modules[f"{_TE}.distributed"], "gather_along_first_dim", self._gather)
        base = sys.modules[f"{_TE}.module.base"]
        observe(base, "fill_userbuffers_buffer_for_all_gather", self._gather_in_gemm)

    def get(self, quantized: Any) -> Any:
        places = (self._kept.get(key, {}).get(start) for key, start in _keys(quantized))
        return next((original for original in places if original is not None), None)

    def keep(self, quantized: Any, original: Any) -> None:
        for key, start in _keys(quantized):
            self._kept.setdefault(key, {})[start] = original
        if isinstance(original, Sample):
            self.note_scratch([original.rows.values, original.columns.values, original.amax])

    def note_scratch(self, tensors: Iterable[Any]) -> None:
        """These have just been made, and a later graph may need them."""
        if scratch.is_in_use():
            self._in_scratch += map(weakref.ref, tensors)

    def clear(self) -> None:
        self._kept.clear()
        self._in_scratch.clear()

    def make_lasting(self) -> None:
        """Move the samples that a later graph may need out of the memory that all graphs share."""
        for reference in self._in_scratch:
            if (tensor := reference()) is not None:
                copy = scratch.lasting(functools.partial(torch.empty_like, tensor))
                tensor.set_(copy.copy_(tensor))
        self._in_scratch.clear()

    def _with_seed(self, before: Before, *args: Any, **options: Any) -> After | None:
        """A tensor of one kind is always sampled in the same places, so that samples add up."""
        in_backward = torch._C._current_autograd_node() is not None
        seed = GRADIENT if in_backward and callers(up_to_module=True).module is None else INPUT
        seed = WEIGHT if args and isinstance(args[0], torch.nn.Parameter) else seed
        return self._pass_on(before, seed, *args, **options)

    def _cast(self, seed: int, tensor: Any, *rest: Any, noop: Any = None, **_: Any) -> After:
        # With this flag, a graph may leave a cached weight as it is.
        may_be_skipped = noop is not None or any(each is not None for each in rest[2:3])

        def keep(result: Any) -> None:
            if (quantized := _quantized_in(result)) is None:
                return
            if self.are_whole:
                self.keep(quantized, tensor.detach())
            elif may_be_skipped or has_moved(tensor) or tensor.dim() < 2:
                self.keep(quantized, None)
            else:
                self.keep(quantized, sample_of(tensor, seed, run_of(quantized)))

        return functools.partial(self._quietly, keep)

    def _split(self, seed: int, tensor: Any, sizes: Sequence[int], *_: Any, **__: Any) -> After:
        def keep(result: Any) -> None:
            starts = [0, *itertools.accumulate(sizes)]
            groups = range(len(sizes)) if self.are_whole else largest_groups(sizes)
            for group in groups if result is not FAILED else []:
                part = tensor[starts[group] : starts[group + 1]].detach()
                self.keep(result[group], part if self.are_whole else sample_of(part, seed))

        return functools.partial(self._quietly, keep)

    def _cast_groups(
        self,
        seed: int,
        tensor: Any,
        _quantizer: Any,
        count: int,
        sizes: Any,
        *_: Any,
        **options: Any,
    ) -> After:
        def keep(result: Any) -> None:
            if (grouped := _quantized_in(result)) is None:
                return
            if self.are_whole or options.get("noop_flag") is not None:
                self.keep(grouped, None)
            elif sizes is not None:
                self.keep(grouped, sample_of_first_expert(tensor, sizes, seed))
            else:
                weights = as_matrix(tensor)
                first = sample_of(weights[: len(weights) // count], WEIGHT, run_of(grouped))
                self.keep(grouped, first._replace(shape=tuple(weights.shape)))

        return functools.partial(self._quietly, keep)

    def _fused(self, function: Any, seed: int, *args: Any, **options: Any) -> After:
        """Work the result out again in high precision, in which it is never written."""

        def is_input(argument: Any) -> bool:
            return isinstance(argument, torch.Tensor) and argument.dim() > 1

        def unquantized(*pieces: Any) -> Any:
            remaining = iter(pieces)
            result = function(*(next(remaining) if is_input(x) else x for x in plain), **options)
            return result if isinstance(result, torch.Tensor) else result[0]

        def keep(result: Any) -> None:
            if (quantized := _quantized_in(result)) is None or storage_of(args[0]):
                return
            inputs = list(filter(is_input, plain))
            if self.are_whole:
                self.keep(quantized, unquantized(*inputs))
            else:
                self.keep(quantized, sample_of_result(unquantized, inputs, seed))

        # A quantizer and a quantized output are both known by their class.
        plain = [None if storage_of(each) else each for each in args]
        return functools.partial(self._quietly, keep)

    def _gather(self, seed: int, inp: Any, process_group: Any, *_: Any, **__: Any) -> After:
        def keep(result: Any) -> None:
            # Only this rank's part has an original, which a sample can say and a tensor cannot.
            if self.are_whole or (whole := _quantized_in(result)) is None or whole is inp:
                return
            known = self.get(whole)
            if known is None or known.shape[0] != read_operand(whole).rows:
                own = self.get(inp) if storage_of(inp) else sample_of(inp, seed)
                if own is not None:
                    self.keep(whole, own._replace(part=torch.distributed.get_rank(process_group)))

        return functools.partial(self._quietly, keep)

    def _gather_in_gemm(
        self, seed: int, _comm: Any, inp: Any, _quantizer: Any, group: Any
    ) -> After:
        return self._gather(seed, inp, group)


def _look_up_again(operation: Any, *_: Any, **__: Any) -> None:
    """Give this operation the observed function: it took its own before that was observed."""
    name = getattr(getattr(operation, "_fused_function", None), "__name__", "")
    if observed := getattr(sys.modules["transformer_engine_torch"], name, None):
        operation._fused_function = observed


def scheme_of(quantized: Any) -> Scheme:
    """How its row-wise copy is quantized, and but for the Hadamard transform the other too."""
    format_, is_grouped = read_operand(quantized).format, is_grouped_tensor(quantized)
    quantizer: Any = getattr(quantized, "quantizer" if is_grouped else "_quantizer", None)
    is_square = getattr(quantizer, "with_2d_quantization", False)
    scale = "pow2" if getattr(quantizer, "force_pow_2_scales", False) else "fp32"
    if format_.precision == "nvfp4":
        if quantizer is None or getattr(quantizer, "row_scaled_nvfp4", False):
            raise UnseenError("scheme")
        block, is_random = (16 if is_square else 1, 16), quantizer.stochastic_rounding
        return Scheme("e2m1", block, "e4m3", quantizer.with_rht, is_random)
    if format_.precision == "mxfp8":
        return Scheme(format_.element, (32 if is_square else 1, 32), "pow2")
    if format_.precision != "fp8":
        raise UnseenError("scheme")
    if format_.scaling == "block":
        is_square = quantizer.block_scaling_dim == 2 if is_grouped else quantized._is_2D_scaled
        return Scheme(format_.element, (128 if is_square else 1, 128), scale)
    return Scheme(format_.element, scale=scale)


def run_of(quantized: Any) -> int:
    return scheme_of(quantized).block[0] or 1


def largest_groups(sizes: Sequence[int]) -> list[int]:
    """The experts that stand for their layer."""
    used = [group for group, size in enumerate(sizes) if size]
    return sorted(used, key=lambda group: -sizes[group])[:_MOST_GROUPS]


def first_member(tensor: Any) -> Any:
    """Of a grouped tensor in high precision. If sizes differ, the others' rows follow its own."""
    if not is_grouped_tensor(tensor):
        return tensor
    if tensor.quantizer is not None:
        raise UnseenError("experts")
    rows, columns = tensor.logical_shape
    rows //= tensor.num_tensors if tensor.first_dims is None else 1
    return tensor.rowwise_data.view(-1, columns)[:rows]


def shares_memory(one: Any, other: Any) -> bool:
    return not {start for _, start in _places(one)}.isdisjoint(at for _, at in _places(other))


def _quantized_in(result: Any) -> Any:
    results = result if isinstance(result, list | tuple) else [result]
    return next(filter(is_quantized, results), None)


def _keys(quantized: Any) -> Iterator[tuple[Any, int]]:
    # Autograd saves only a storage's buffers, which an offloading job brings back to other memory.
    if not isinstance(quantized, torch.Tensor):
        yield identity_of(quantized), 0
    yield from _places(quantized)


def _places(quantized: Any) -> Iterator[tuple[Any, int]]:
    for name in _BUFFERS:
        buffer = getattr(quantized, name, None)
        if isinstance(buffer, torch.Tensor) and buffer.numel():
            yield buffer.untyped_storage(), buffer.data_ptr()
