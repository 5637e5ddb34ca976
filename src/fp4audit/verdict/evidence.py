"""Finds where an audit shows too little for a pass."""

from collections.abc import Iterator
from dataclasses import replace

from fp4audit.audit.model import EARLY_END, LOST_PEER, Gap
from fp4audit.figures.costs import MATERIAL_SHARE, work_shares
from fp4audit.kernels.classifier import Classifier
from fp4audit.precision import BITS, MIXED, UNKNOWN, falls_short, is_low
from fp4audit.verdict.case import Case
from fp4audit.wording import count, fold, short_kernel, some, spans

NO_REQUEST = Gap(
    "No low precision was requested or seen.",
    "If some was meant, say which with --expect nvfp4, mxfp8 or fp8. For a baseline, "
    "pass --expect bf16.",
    "no-request",
)
_KNOWN = {*BITS, MIXED}


def missing_evidence(case: Case) -> Iterator[Gap]:
    audit, intent = case.audit, case.intent
    if audit.previewed_recipe:
        yield Gap("This is a preview: it traced nothing.", "Show it with `fp4audit preview FILE`.")
        return
    yield from audit.gaps
    yield from _missing_turns(case) if audit.rehearsal else _missing_ranks(case)
    if not any(gemm.executed != UNKNOWN for gemm in audit.gemms) and audit.gaps:
        return
    if not audit.gemms:
        yield Gap("No GEMM was seen.", "Capture whole training steps, with CUDA kernels traced.")
        return
    if intent.default.precision is None:
        yield NO_REQUEST
    idle = [rank.rank for rank in audit.ranks if not rank.steps or rank.rank not in case.by_rank]
    if idle and audit.run.is_probed and not audit.gaps:
        yield Gap(f"No GEMM of rank {spans(idle)} was measured after warm-up.")
    lost = {gemm.rank for gemm in audit.gemms if gemm.module is None and gemm.lost_its_layer}
    if lost and audit.run.is_probed:
        yield Gap(f"The layers of rank {spans(lost)} were not recorded.")
    if not case.precision_shares.keys() <= _KNOWN:
        yield from _unknown_precision(case)
    yield from _disagreeing_witnesses(case)
    yield from _known_by_name_only(case)
    yield from _doubtful_exemptions(case)


def unmet_request(case: Case) -> Iterator[Gap]:
    """Says if no GEMM ran as requested, which no waiver, map or severity can make a pass."""
    requested = case.intent.default.precision
    ran = case.precision_shares
    if not requested or requested in ran:
        return
    if not (is_low(requested) and any(is_low(x) and not falls_short(x, requested) for x in ran)):
        yield Gap(
            f"No GEMM is known to have run in {requested.upper()}.",
            "If the settings allow every layer something else, narrow them or expect that instead.",
        )


def _missing_ranks(case: Case) -> Iterator[Gap]:
    audit, meant = case.audit, case.settings.ranks
    missing = case.missing_ranks if meant is None else meant - {rank.rank for rank in audit.ranks}
    if missing and (audit.ranks or audit.gemms):
        advice = (
            "Run `check` on every node with --save DIR, then judge them together: "
            "fp4audit report DIR."
            if audit.run.is_probed
            else "Give `report` every rank's trace"
            + ("." if meant else ", or name the profiled ones with --ranks.")
        )
        has_failed = any(gap.topic in (EARLY_END, LOST_PEER) for gap in audit.gaps)
        among = f"{count(len(missing), 'rank')} of {len(meant) if meant else audit.run.world_size}"
        yield Gap(f"{among} did not report: {spans(missing)}.", None if has_failed else advice)


def _missing_turns(case: Case) -> Iterator[Gap]:
    """Names the ranks that a rehearsal lacks. Those in the settings are of the real job."""
    audit, ends = case.audit, case.settings.of("precision-fallback")
    absent = {r.number for r in audit.rehearsal if r.meant} - {r.rank for r in audit.ranks}
    has_tail = case.settings.of("nvfp4-recipe")["high_precision_tail"]
    if absent and audit.ranks:
        advice = "It ends at the first rank that does not finish. Mend that, and run it again."
        yield Gap(f"The rehearsal lacks rank {spans(absent)}.", advice)
    elif (
        case.missing_ranks
        and audit.ranks
        and (has_tail or ends["start_share"] or ends["tail_share"])
    ):
        yield Gap(
            "The settings treat the model's ends apart, but not every stage was rehearsed.",
            f"Use --rehearse auto/{audit.run.world_size}.",
        )


def _unknown_precision(case: Case) -> Iterator[Gap]:
    intent = case.intent
    for rank, gemms in case.by_rank.items():
        unknown = [
            (gemm, share)
            for gemm, share in zip(gemms, work_shares(gemms), strict=True)
            if gemm.executed not in _KNOWN and not intent.of(gemm).exempt
        ]
        share = sum(share for _, share in unknown)
        layers = [gemm.module for gemm, _ in unknown if gemm.module and intent.layer_of(gemm)]
        if layers or share > MATERIAL_SHARE:
            if not any(gemm.kernel for gemm, _ in unknown) and case.audit.run.is_probed:
                yield Gap(f"The trace lacks rank {rank}'s kernels.", "Let the check finish.")
                return
            names = some(layers or (short_kernel(gemm.kernel) for gemm, _ in unknown), 2)
            yield Gap(
                f"The precision of {share:.0%} of rank {rank}'s GEMM work is unknown: {names}.",
                _advice_on_unknown(case, {gemm.kernel for gemm, _ in unknown if gemm.kernel}),
            )
            return


def _advice_on_unknown(case: Case, kernels: set[str]) -> str:
    if not any("any-format" in Classifier.built_in(name).tags for name in kernels):
        return "If these are kernels of your own, add their signatures to fp4audit.toml."
    return "Such a kernel has one name for several formats, so only its operands can tell" + (
        ", and fp4audit does not see the call that launches it."
        if case.audit.run.is_probed
        else ": run the job under `fp4audit check`."
    )


def _disagreeing_witnesses(case: Case) -> Iterator[Gap]:
    for gemm in [gemm for gemm in case.audit.gemms if gemm.dispatched != gemm.executed]:
        if gemm.dispatched in BITS and BITS.get(gemm.executed) not in (None, BITS[gemm.dispatched]):
            yield Gap(
                f"{gemm.module or 'A GEMM'} was given {gemm.dispatched.upper()} operands, but its "
                f"kernel reads as {gemm.executed.upper()}: {short_kernel(gemm.kernel)}.",
                "Run `fp4audit doctor`; if the kernel is misread, add its signature to "
                "fp4audit.toml.",
            )
            return


def _known_by_name_only(case: Case) -> Iterator[Gap]:
    """Says if only kernels' own names show low precision. They may still multiply in BF16."""
    unseen = {g.kernel for g in case.audit.gemms if not g.dispatched and is_low(g.executed)}
    classifier = Classifier(case.settings.kernels)
    named = {name for name in unseen if name and classifier.is_self_named(name)}
    for rank, gemms in case.by_rank.items() if named else []:
        pairs = zip(gemms, work_shares(gemms), strict=True)
        own = [
            (gemm, share) for gemm, share in pairs if gemm.kernel in named and not gemm.dispatched
        ]
        if (share := sum(share for _, share in own)) > MATERIAL_SHARE:
            names = some((short_kernel(gemm.kernel) for gemm, _ in own), 2)
            yield Gap(
                f"Only its kernels' own names say that {share:.0%} of rank {rank}'s GEMM work ran "
                f"low: {names}.",
                "`fp4audit check` reads a Triton kernel's instructions. Vouch for any other with "
                "a signature in fp4audit.toml.",
            )
            return


def _doubtful_exemptions(case: Case) -> Iterator[Gap]:
    """Says if layers would be fallbacks but for a lack of Dgrads, which may only be unseen."""
    trained = (replace(gemm, forward_only=False) for gemm in case.audit.gemms if gemm.may_train)
    if layers := fold(gemm.module or "" for gemm in trained if case.intent.is_fallback(gemm)):
        yield Gap(
            f"It is not known whether gradients flow through {some(layers, 2)}, which ran high: no "
            "Dgrad was seen, but a compiled region or an autograd.Function may hide it.",
            "If they are only evaluated, call them outside it, under torch.no_grad(). If they are "
            "meant to run high, give them a [[precision]] table in fp4audit.toml.",
        )
