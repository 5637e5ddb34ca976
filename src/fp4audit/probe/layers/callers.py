"""Who called: modules and the user's line, read off the Python stack.

Module hooks would tell the same, but they change what torch.compile compiles.
"""

import sys
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any

import torch

# Packages whose lines are not the user's, wherever they lie. The frameworks add theirs.
LIBRARIES = {"fp4audit", "fp4audit_probe", "torch", "transformer_engine"}
_COMPILER = ("torch._inductor", "torch._functorch._aot_autograd")
_INDUCTORS_CODE = "torch._inductor.runtime.compile_tasks."
_DDP_PIECES = "torch._dynamo.backends.distributed"  # its modules wrap the parts of a region
_TE_LAYERS = ("transformer_engine.pytorch.module", "transformer_engine.pytorch.ops")
# te.ops and delayed Wgrad reach their GEMMs without Module.__call__.
_TE_METHODS = {"forward", "fuser_forward", "backward_dw"}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_START_FOLDER = Path.cwd()


@dataclass(frozen=True)
class _Code:
    code: CodeType
    user_file: str | None
    runs_module: bool
    starts_backward: bool
    in_te_layer: bool
    compiled: bool


@dataclass
class Callers:
    module: Any = None  # the innermost one that is running
    root: Any = None  # the outermost
    source: str | None = None  # "train.py:12"
    # Both tell of the frames between the call and the innermost module.
    in_te_layer: bool = False
    compiled: bool = False
    is_partial: bool = False  # `root` is unknown, and `source` may be


# By id, because hashing a code object reads all of it. Each entry keeps its code alive.
_known: dict[int, _Code] = {}


def callers(*, up_to_module: bool = False) -> Callers:
    """Read the stack; with `up_to_module`, only as far as the innermost module."""
    found = Callers()
    module_frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = _known.get(id(frame.f_code)) or _describe(frame)
        # On a GPU the backward pass has a thread of its own; elsewhere, stop where it began.
        if code.starts_backward:
            break
        if found.module is None:
            found.in_te_layer |= code.in_te_layer
            found.compiled |= code.compiled
        if code.runs_module:
            module_frames.append(frame)
            if found.module is None:
                found.module = _first_module([frame])
                if up_to_module and found.module is not None:
                    found.is_partial = True
                    return found
        elif found.source is None and code.user_file:
            found.source = f"{code.user_file}:{frame.f_lineno}"
        frame = frame.f_back
    found.root = _first_module(reversed(module_frames))
    return found


def generated_line() -> tuple[str, int] | None:
    """The line of a compiler's own code that is running. Each GEMM there has one to itself."""
    for frame, line in walk_stack(sys._getframe(1)):
        file = frame.f_code.co_filename
        if file.startswith("<eval_with_key>") or _module_name(frame).startswith(_INDUCTORS_CODE):
            return file, line
    return None


def calling_package() -> str:
    """The top-level package of the nearest frame outside the probe and contextlib."""
    packages = (_module_name(frame).partition(".")[0] for frame, _ in walk_stack(sys._getframe(1)))
    return next((p for p in packages if p not in ("fp4audit_probe", "contextlib")), "")


def called_from(function_suffix: str) -> bool:
    # Not `walk_stack`, which works out each line number: this runs in every backward pass.
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not frame.f_code.co_name.endswith(function_suffix):
        frame = frame.f_back
    return frame is not None


def given_to_function() -> tuple[Any, ...]:
    """The arguments of the innermost autograd.Function that is running its forward pass."""
    frames = (frame for frame, _ in walk_stack(sys._getframe(1)) if frame.f_code.co_name == "apply")
    frame = next((each for each in frames if _module_name(each) == "torch.autograd.function"), None)
    return tuple(frame.f_locals.get("args", ())) if frame else ()


def _first_module(frames: Iterable[FrameType]) -> Any:
    for frame in frames:
        # Reading locals keeps them alive until the frame ends; these hold only its inputs.
        module = frame.f_locals.get("self")
        is_made = isinstance(module, torch.fx.GraphModule) or type(module).__module__ == _DDP_PIECES
        if isinstance(module, torch.nn.Module) and not is_made:
            return module
    return None


def _module_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _describe(frame: FrameType) -> _Code:
    code, module = frame.f_code, _module_name(frame)
    in_te_layer = module.startswith(_TE_LAYERS)
    is_te_method = in_te_layer and code.co_name in _TE_METHODS and code.co_varnames[:1] == ("self",)
    _known[id(code)] = _Code(
        code,
        user_file=user_file(code.co_filename, module),
        runs_module=is_te_method or code.co_name == "_wrapped_call_impl",
        starts_backward=code.co_name in ("_engine_run_backward", "custom_backward"),
        in_te_layer=in_te_layer,
        compiled=module.startswith(_COMPILER),
    )
    return _known[id(code)]


def user_file(filename: str, module: str) -> str | None:
    """The file as it may stand in a shared audit, or None if it is a library's."""
    is_library = module.partition(".")[0] in LIBRARIES or "-packages/" in filename
    if is_library or filename.startswith(("<", _STANDARD_LIBRARY)):
        return None
    path = (_START_FOLDER / filename).resolve()
    return str(path.relative_to(_START_FOLDER)) if path.is_relative_to(_START_FOLDER) else path.name
