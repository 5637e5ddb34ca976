"""Finds where an audit shows too little for a pass."""

from collections.abc import Iterator

from fp4audit.audit.costs import MATERIAL_SHARE, by_rank, work_shares
from fp4audit.audit.model import Audit, Gap
from fp4audit.checks.blocks import missing_ranks
from fp4audit.checks.intent import Intent
from fp4audit.precision import BITS, MIXED, UNKNOWN, falls_short, is_low
from fp4audit.wording import count, short_kernel, some, spans

_KNOWN = {*BITS, MIXED}


def missing_evidence(audit: Audit, intent: Intent) -> Iterator[Gap]:
    yield from audit.gaps
    yield from _missing_ranks(audit)
    if not any(gemm.executed != UNKNOWN for gemm in audit.gemms) and audit.gaps:
        return
    if not audit.gemms:
        yield Gap("No GEMM was seen.", "Capture whole training steps, with CUDA kernels traced.")
        return
    if intent.default.precision is None:
        yield Gap(
            "No low precision was requested or seen.",
            "If some was meant, say which with --expect nvfp4, mxfp8 or fp8.",
        )
    if audit.run.is_probed and not audit.gaps:
        with_gemms = by_rank(audit.gemms)
        if idle := [r.rank for r in audit.ranks if not r.steps or r.rank not in with_gemms]:
            yield Gap(f"No GEMM of rank {spans(idle)} was measured after warm-up.")
    yield from _unknown_precision(audit, intent)
    yield from _disagreeing_witnesses(audit)


def unmet_request(audit: Audit, intent: Intent) -> Iterator[Gap]:
    """A pass says that the request ran. Waivers, maps and severities cannot make that true."""
    requested = intent.default.precision
    ran = {gemm.executed for gemm in audit.gemms}
    if requested and not any(is_low(each) and not falls_short(each, requested) for each in ran):
        yield Gap(
            f"No GEMM is known to have run in {requested.upper()}.",
            "If the settings allow every layer something else, narrow them or expect that instead.",
        )


def _missing_ranks(audit: Audit) -> Iterator[Gap]:
    if (missing := missing_ranks(audit)) and (audit.ranks or audit.gemms):
        advice = (
            "Run `check` on every node with --save DIR, then judge them together: "
            "fp4audit report DIR."
            if audit.run.is_probed
            else "Profile every rank, and give `report` all of their traces."
        )
        yield Gap(
            f"{count(len(missing), 'rank')} of {audit.run.world_size} did not report: "
            f"{spans(missing)}.",
            advice,
        )


def _unknown_precision(audit: Audit, intent: Intent) -> Iterator[Gap]:
    for rank, gemms in by_rank(audit.gemms).items():
        if all(gemm.executed in _KNOWN for gemm in gemms):
            continue
        unknown = [
            (gemm, share)
            for gemm, share in zip(gemms, work_shares(gemms), strict=True)
            if gemm.executed not in _KNOWN and not intent.of(gemm).exempt
        ]
        share = sum(share for _, share in unknown)
        layers = [gemm.module for gemm, _ in unknown if gemm.module and intent.layer_of(gemm)]
        if layers or share > MATERIAL_SHARE:
            names = some(layers or (short_kernel(gemm.kernel) for gemm, _ in unknown), 2)
            yield Gap(
                f"The precision of {share:.0%} of rank {rank}'s GEMM work is unknown: {names}.",
                "If these are kernels of your own, add their signatures to fp4audit.toml.",
            )
            return


def _disagreeing_witnesses(audit: Audit) -> Iterator[Gap]:
    for gemm in audit.gemms:
        if gemm.dispatched in BITS and BITS.get(gemm.executed) not in (None, BITS[gemm.dispatched]):
            yield Gap(
                f"{gemm.module or 'A GEMM'} was given {gemm.dispatched.upper()} operands, but its "
                f"kernel reads as {gemm.executed.upper()}: {short_kernel(gemm.kernel)}.",
                "Run `fp4audit doctor`; if the kernel is misread, add its signature to "
                "fp4audit.toml.",
            )
            return
