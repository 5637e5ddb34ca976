"""Builds the audit of a trace that was made without the probe. Each process is a rank."""

from collections.abc import Iterator

import numpy as np

from fp4audit.attribution.casts import owners_of_casts
from fp4audit.attribution.enclosing_ranges import EnclosingRanges, Mask, distinct_rows
from fp4audit.attribution.operators import Product
from fp4audit.attribution.profiled import Profiled
from fp4audit.attribution.step_timeline import TimelineBuilder
from fp4audit.attribution.timeline import NS_PER_US, busy_us, kernel_totals
from fp4audit.attribution.traffic import Traffic
from fp4audit.audit.model import PASSES, ROLES, Audit, Gap, Gemm, Layer, Note, Rank, Run
from fp4audit.kernels.classifier import Classifier, KernelClass
from fp4audit.precision import UNKNOWN, executed_precision, is_low
from fp4audit.readers.trace import ABSENT, Column, Trace, distinct
from fp4audit.wording import some

_GEMM, _QUANTIZATION, _ATTENTION = map(ROLES.index, ("gemm", "quantization", "attention"))
_RANGE_ROLES = (None, *ROLES)
_CAPTURE_AGAIN = {
    "nsys": "`nsys profile -t cuda,nvtx --cuda-graph-trace=node COMMAND` "
    "(on Blackwell `-t cuda-sw,nvtx`, as hardware tracing may record no kernel)",
    "kineto": "`ProfilerActivity.CUDA` among the profiler's activities",
}


def audit_trace(trace: Trace, source: str, classifier: Classifier) -> Audit:
    """Builds the audit of an "nsys" or "kineto" trace. Ranks count from 0 in the pids' order."""
    run = Run(source, gpu=trace.gpu, compute_capability=trace.compute_capability)
    run.world_size, run.created = trace.world_size, trace.created
    run.profiler = "torch" if source == "kineto" else source
    run.versions = {"profiler": trace.producer} if trace.producer else {}
    audit = Audit(run, gaps=[Gap(*each) for each in trace.gaps])
    if len(trace.kernels):
        _Attribution(trace, classifier).add_to(audit)
    elif not audit.gaps:
        advice = f"Capture again with {_CAPTURE_AGAIN[source]}, over whole training steps."
        audit.gaps.append(Gap("The trace holds no kernels.", advice))
    return audit


def role_of(named: KernelClass, around: str | None) -> str:
    """A kernel's role, given its name's and that of the library call which launched it."""
    if around in (None, "other") or named.role == "communication":
        return named.role
    if around == "gemm":  # such a call also launches helpers and casts
        return "gemm" if "unrecognised" in named.tags else named.role
    return around or named.role


class _Attribution:
    def __init__(self, trace: Trace, classifier: Classifier) -> None:
        self._trace, self._kernels = trace, trace.kernels
        self._classes = [classifier.classify(name) for name in trace.kernel_names]
        self._around = around = EnclosingRanges(trace)
        self._call = around.enclosing(slice(None), lambda meaning: meaning.role)
        call_roles = np.array([_RANGE_ROLES.index(each.role) for each in around.meanings], np.int8)
        table = [[ROLES.index(role_of(c, role)) for role in _RANGE_ROLES] for c in self._classes]
        self._roles = np.array(table, dtype=np.int8)[
            self._kernels.name, call_roles[around.meaning_of_range][self._call]
        ]

    def add_to(self, audit: Audit) -> None:
        process = self._kernels.process
        pids = distinct(process).tolist()
        profiled = Profiled(self._trace)
        for rank, pid in enumerate(pids):
            own = np.flatnonzero(process == pid)
            start, end = self._kernels.start[own], self._kernels.end[own]
            window_us = float(end.max() - start.min()) / NS_PER_US
            audit.ranks.append(Rank(rank, window_us=window_us, busy_us=busy_us(start, end)))
            audit.kernels += kernel_totals(self._trace, self._classes, own, self._roles[own], rank)
            for gemm, layer in self._rows(rank, own):
                audit.gemms.append(gemm)
                if layer and layer not in audit.layers:
                    audit.layers.append(layer)
            steps, traffic = profiled.steps(pid), Traffic(self._trace, own, self._roles[own])
            audit.collectives += traffic.rows(rank, len(steps), *profiled.flows(pid))
            gemms = [gemm for gemm in audit.gemms if gemm.rank == rank]
            builder = TimelineBuilder(self._trace, own, self._roles[own], gemms, traffic.purposes)
            audit.timelines += builder.of_middle_step(rank, steps)
        if len(pids) > 1:
            listed = some(("unknown" if pid == ABSENT else str(pid) for pid in pids), 8)
            audit.notes.append(Note(f"Ranks number a trace's processes in order of pid: {listed}."))

    def _rows(self, rank: int, own: Column) -> Iterator[tuple[Gemm, Layer | None]]:
        """Makes a row for each layer, pass, kernel and shape. Times are means, which add up."""
        kernels, around = self._kernels, self._around
        gemms, time = self._multiplications(own[self._roles[own] == _GEMM])
        if not len(gemms):
            return
        owners, owner = around.owners(gemms)
        passes, name = around.passes(gemms), kernels.name[gemms]
        call = around.meaning_of_range[self._call[gemms]]
        replayed = kernels.launched[gemms] != kernels.origin_time[gemms]
        examples, row = distinct_rows(owner, passes, name, call, replayed.astype(np.int64))
        calls = np.bincount(row)
        gemm_us, quantize_us = (
            np.bincount(row, total) / calls / NS_PER_US for total in (time, self._casts(own, gemms))
        )
        for number, at in enumerate(examples.tolist()):
            module, kind, type_ = owners[owner[at]]
            gemm = self._describe(
                Gemm(rank, module, PASSES[passes[at]], UNKNOWN, int(calls[number])),
                int(name[at]),
                around.meanings[call[at]].product or Product(),
            )
            gemm.gemm_us, gemm.captured = round(float(gemm_us[number]), 3), bool(replayed[at])
            if is_low(gemm.executed):
                gemm.quantize_us = round(float(quantize_us[number]), 3)
            yield gemm, Layer(rank, module, kind, type_) if module and kind else None

    def _describe(self, gemm: Gemm, name: int, product: Product) -> Gemm:
        named = self._classes[name]
        gemm.kernel, gemm.scaling = self._trace.kernel_names[name], named.scaling
        gemm.m, gemm.k, gemm.n, gemm.groups, gemm.dispatched, gemm.operands = product
        gemm.executed, gemm.inferred = executed_precision(
            named.precision or UNKNOWN, gemm.dispatched
        )
        return gemm

    def _multiplications(self, candidates: Column) -> tuple[Column, Column]:
        """The kernels that each stand for one GEMM, and that GEMM's time."""
        kernels = self._kernels
        candidates = candidates[~self._tagged("epilogue", candidates)]
        # Beside a known GEMM, an unrecognised kernel of the same call is a helper.
        call, is_guess = self._call[candidates], self._tagged("unrecognised", candidates)
        if is_guess.any():
            candidates = candidates[~(is_guess & np.isin(call, call[~is_guess]))]
            call = self._call[candidates]
        time = kernels.end[candidates] - kernels.start[candidates]
        # An operator's shape is that of all its kernels together, so the longest stands for them.
        has_shape = np.array([bool(m.product and m.product.m) for m in self._around.meanings])
        shaped = np.flatnonzero(has_shape[self._around.meaning_of_range[call]])
        shaped = shaped[np.argsort(-time[shaped], kind="stable")]
        launched = kernels.launched[candidates[shaped]]
        replay = np.where(launched == kernels.origin_time[candidates[shaped]], ABSENT, launched)
        longest, group = distinct_rows(call[shaped], np.unique(replay, return_inverse=True)[1])
        time[shaped[longest]] = np.bincount(group, time[shaped])
        followers = np.delete(shaped, longest)
        return np.delete(candidates, followers), np.delete(time, followers)

    def _casts(self, own: Column, gemms: Column) -> Column:
        """For each GEMM, the time of its casts."""
        kernels, roles = self._kernels, self._roles[own]
        casts = own[(roles == _QUANTIZATION) & ~self._tagged("step-level", own)]
        follows = self._tagged("after-gemm", casts)
        owner = owners_of_casts(kernels, gemms, own[roles == _ATTENTION], casts, follows)
        owned, totals = casts[owner != ABSENT], np.zeros(len(gemms), dtype=np.int64)
        np.add.at(totals, owner[owner != ABSENT], kernels.end[owned] - kernels.start[owned])
        return totals

    def _tagged(self, tag: str, kernels: Column) -> Mask:
        has_tag = np.array([tag in named.tags for named in self._classes])
        return has_tag[self._kernels.name[kernels]]
