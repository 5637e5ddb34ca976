"""torch.compile: keeps the graph of each region as it is compiled, and tells of its calls."""

import functools
from contextlib import suppress
from typing import Any

from ..core import Probe
from ..operands.programs import Program, listeners
from ..patching import After


def attach(probe: Probe, module: Any) -> None:
    if probe.plan.numerics and not probe.plan.preview:
        keeping = functools.partial(_keeping, probe)
        probe.step_hooks.replace(module.OutputGraph, "call_user_compiler", keeping)


def _keeping(probe: Probe, compile_graph: Any) -> Any:
    @functools.wraps(compile_graph)
    def compile_and_keep(output: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        program = None
        # Before the compiler changes the graph. The layers of one that is not kept stay unjudged.
        with suppress(Exception):
            program = None if output.export or output.package else Program(graph)
        compiled = compile_graph(output, graph, *args, **kwargs)
        if program is None:
            return compiled
        observed = probe.step_hooks.wrap(compiled, functools.partial(_called, program))

        # Dynamo would unwrap a wrapper that had the attributes of `compiled`.
        def region(*inputs: Any) -> Any:
            return observed(*inputs) if listeners.on_call else compiled(*inputs)

        return region

    return compile_and_keep


def _called(program: Program, *inputs: Any) -> After | None:
    return listeners.on_call(program, inputs) if listeners.on_call else None
