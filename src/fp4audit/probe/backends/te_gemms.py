"""Transformer Engine's GEMMs, casts and fused attention, seen where Python calls its extension."""

import functools
import sys
from typing import Any

import torch

from ..core import Probe
from ..events import Attention
from ..instruments.gemms import Call
from ..layers.callers import Callers, callers
from ..layers.owners import LINEAR, Layer
from ..layers.weights import matrices
from ..operands.tap import no_operands
from ..operands.te import TeGemm
from ..patching import After
from .formats import combine
from .te_quantizers import lacking, lacking_in_operation
from .te_storage import Operand, read_custom, read_operand, storage_of_class

# At this boundary the layout is the pass. TE's C++ then rewrites most layouts to TN.
_PASSES = {"TN": "fprop", "NN": "dgrad", "NT": "wgrad"}
_OUTPUT_TYPES = {"kFloat32": "fp32", "kBFloat16": "bf16", "kFloat16": "fp16"}
_MULTI_TENSOR_CASTS = ("split_quantize", "multi_tensor_quantize", "group_quantize")


def attach(probe: Probe, _te: Any) -> None:
    partial, extension = functools.partial, sys.modules["transformer_engine_torch"]
    # Some of TE's modules reach the extension through a package's copy of its names.
    gemms = partial(probe.gemms.hooks.observe, extension, everywhere=True)
    casts = partial(probe.casts.hooks.observe, extension, everywhere=True)
    gemms("generic_gemm", partial(_gemm, probe))
    gemms("te_general_grouped_gemm", partial(_grouped_gemm, probe))
    casts("quantize", partial(_quantize, probe))
    for name in _MULTI_TENSOR_CASTS:
        casts(name, partial(_cast, probe), optional=True)
    for name, pass_ in (("fused_attn_fwd", "fprop"), ("fused_attn_bwd", "dgrad")):
        probe.gemms.hooks.observe(extension, name, partial(_attention, probe, pass_))
    gemm = sys.modules["transformer_engine.pytorch.cpp_extensions"].gemm
    wrappers = partial(probe.gemms.hooks.observe, gemm, optional=True, everywhere=True)
    wrappers("custom_gemm", partial(_custom_gemm, probe), everywhere=False)
    # The extension is told only on the device whether this one adds to its output.
    wrappers("general_grouped_gemm_for_grouped_tensor", partial(_grouped_tensor_gemm, probe))
    probe.tap.originals.observe(probe.tap.hooks)
    if probe.plan.numerics:
        probe.numerics.attention.observe(probe.tap.hooks)
        grouped = sys.modules.get("transformer_engine.pytorch.ops.basic.grouped_linear")
        if grouped is not None:
            probe.numerics.experts.observe_delayed(probe.tap.hooks, grouped.GroupedLinear)


def _gemm(probe: Probe, *args: Any, **options: Any) -> After | None:
    """Place a dense GEMM. This is the hottest hook, so it is spared the handling of groups."""
    a, transpose_a, b, transpose_b = args[:4]
    layout = "NT"[bool(transpose_a)] + "NT"[bool(transpose_b)]
    call = describe_call("te", layout, read_operand(a), read_operand(b), 1, *args[6:7])
    if options.get("comm_overlap") is not None:
        call = call._replace(overlapped=True)
    if call.output_type == "fp32" and any(map(_has_row_scales, (a, b))):
        call = call._replace(output_type=None)  # TE scales this result, and only then casts it
    return probe.tap.around(open_gemm(probe, call, layout, [a]), TeGemm.dense, args, options)


def _has_row_scales(operand: Any) -> bool:
    return bool(getattr(getattr(operand, "_quantizer", None), "row_scaled_nvfp4", False))


def _grouped_gemm(probe: Probe, /, *args: Any, **options: Any) -> After | None:
    a, transpose_a, b, transpose_b, _out, output = args[:6]
    layout = "NT"[bool(transpose_a)] + "NT"[bool(transpose_b)]
    return probe.tap.around(
        _open_groups(probe, layout, a, b, output), TeGemm.grouped, args, options
    )


def _grouped_tensor_gemm(probe: Probe, /, *args: Any, **options: Any) -> After | None:
    given = dict(zip(("A", "B", "out"), args, strict=False)) | options
    leave = _open_groups(probe, given.get("layout", "TN"), given["A"], tokens := given["B"])
    if leave and tokens.first_dims is not None:
        probe.gemms.keep_offsets(tokens.first_dims, tokens.logical_shape[0], are_sizes=True)
    # TE's own layers scale nothing but a bias.
    if any(given.get(name) is not None for name in ("alpha", "beta", "bias_scale")):
        return probe.tap.around(leave, no_operands)
    return probe.tap.around(leave, TeGemm.of_first_expert, given)


def _open_groups(probe: Probe, layout: str, a: Any, b: Any, output: Any = None) -> After | None:
    (left, groups), (right, _groups) = _read_groups(a), _read_groups(b)
    if layout != "NT":
        # Each group has a weight of its own, but the groups share out the tokens.
        left = left._replace(rows=left.rows // groups)
    call = describe_call("te", layout, left, right, groups, output)
    return open_gemm(probe, call, layout, a if isinstance(a, list | tuple) else [a])


def _custom_gemm(probe: Probe, a: Any, b: Any, *args: Any, **kwargs: Any) -> After | None:
    layout = kwargs.get("layout") or next(x for x in args if isinstance(x, str) and x in _PASSES)
    call = describe_call("emulated", layout, read_custom(a), read_custom(b), 1)
    if call.precision != "unknown":
        probe.request(call.precision, "converted", f"{type(a).__name__} operands")
    # What the quantizer's own GEMM is given is not known; only its kernels tell.
    leave = open_gemm(probe, call._replace(precision="unknown"), layout, [a])
    return probe.tap.around(leave, no_operands)


def _read_groups(operand: Any) -> tuple[Operand, int]:
    if not isinstance(operand, list | tuple):
        return read_operand(operand), getattr(operand, "num_tensors", 1)
    groups = [read_operand(part) for part in operand]
    largest = max(groups, key=lambda group: group.rows)
    return largest._replace(rows=sum(group.rows for group in groups)), len(groups)


@functools.lru_cache(maxsize=4096)
def describe_call(
    backend: str, layout: str, a: Operand, b: Operand, groups: int, output: Any = None
) -> Call:
    """`output` is the DType that the extension was asked for."""
    m, k, n = {
        "TN": (b.rows, a.columns, a.rows),
        "NN": (b.rows, a.rows, a.columns),
        "NT": (a.columns, a.rows, b.columns),
    }[layout]
    precision, operands, scaling = combine(b.format, a.format)
    lacks = lacking(layout, a.format.parts, b.format.parts) if precision == "nvfp4" else None
    call = Call(backend, m, k, n, precision, operands, scaling, groups, lacks=lacks)
    return call._replace(output_type=_OUTPUT_TYPES.get(getattr(output, "name", "")))


def open_gemm(probe: Probe, call: Call, layout: str, weights: Any) -> After | None:
    gemms, pass_ = probe.gemms, _PASSES[layout]
    if not probe.wants(call):
        return None
    if pass_ == "fprop":
        where = callers(up_to_module=True)
        layer = _layer(probe, where, call)
        return gemms.forward(_with_recipe_of(layer, call, layout), layer, where, weights)
    node = torch._C._current_autograd_node()
    # A delayed Wgrad is run by its module, outside autograd or inside another layer's node.
    module = callers(up_to_module=True).module if pass_ == "wgrad" or node is None else None
    forwards = [] if module is None else gemms.tape.of_module(module)
    if node is not None and not forwards:
        forwards = gemms.tape.of_node(node)
    features = (call.n, call.k) if pass_ == "dgrad" else (call.m, call.n)
    if match := gemms.tape.claim([(f, pass_) for f in forwards if (f.k, f.n) == features]):
        forward, tokens = match[0], call.m if pass_ == "dgrad" else call.k
        if forward.tokens != tokens:
            forward = forward._replace(tokens=tokens)
        return gemms.open(_with_recipe_of(forward.layer, call, layout), forward, pass_)
    where = callers()
    layer = probe.layers.get(LINEAR, None, node.name() if node else "te.gemm", *features)
    return gemms.unmatched(call, layer, pass_, where)


def _with_recipe_of(layer: Layer, call: Call, layout: str) -> Call:
    if call.precision != "nvfp4" or call.lacks is not None:
        return call
    return call._replace(lacks=lacking_in_operation(layout, layer.owner()))


def _layer(probe: Probe, where: Callers, call: Call) -> Layer:
    layers, module, k, n = probe.layers, where.module, call.k, call.n
    if module is None:
        return layers.get(LINEAR, None, f"{k}x{n}@{where.source}", k, n)
    if where.compiled:
        return layers.in_compiled_region(module, k, n, is_quantized=False)
    if "basic_ops" in module._modules:
        # te.ops fuses on the fly; the operation that holds the weight is the one in the model.
        holders = [
            op
            for op in module.basic_ops
            if any(w.shape[-2:] == (n, k) for w in matrices(op).values())
        ]
        return layers.get(
            LINEAR, layers.take_turn(module, holders, k, n) if holders else module, "", k, n
        )
    if "fc1_weight" in (weights := module._parameters):
        names = [name for name in ("fc1", "fc2") if weights[f"{name}_weight"].shape == (n, k)]
        return layers.get(
            LINEAR, module, layers.take_turn(module, names or ["fc1", "fc2"], k, n), k, n
        )
    return layers.get(LINEAR, module, "", k, n)


def _quantize(
    probe: Probe, _tensor: Any, _quantizer: Any, _output: Any = None, noop: Any = None, **_: Any
) -> After | None:
    # In a CUDA graph a cached weight's cast is still launched, with a flag that makes it return.
    return probe.casts.open(may_be_skipped=noop is not None) if probe.schedule.begin() else None


def _cast(probe: Probe, *_: Any, **__: Any) -> After | None:
    return probe.casts.open() if probe.schedule.begin() else None


def _attention(probe: Probe, pass_: str, *args: Any, **_: Any) -> None:
    if probe.schedule.begin():
        requested = probe.gemms.scopes[-1].fp8_attention
        probe.record.write(Attention(pass_, _has_quantized(frozenset(map(type, args))), requested))


@functools.cache
def _has_quantized(types: frozenset[type]) -> bool:
    return any(issubclass(each, torch.Tensor) and storage_of_class(each) for each in types)
