"""Applies kernel signatures to an audit that was saved without them: the user's, and newer ones."""

from collections import Counter
from collections.abc import Mapping

from fp4audit.attribution.unrecognised import weigh_again
from fp4audit.audit.model import Audit, Gemm
from fp4audit.kernels.classifier import Classifier, KernelClass
from fp4audit.precision import UNKNOWN, executed_precision


def apply_signatures(audit: Audit, classifier: Classifier) -> None:
    names = {kernel.name for kernel in audit.kernels}
    unknown = {kernel.name for kernel in audit.kernels if "unrecognised" in kernel.tags}
    today = {name: classifier.classify(name) for name in unknown}
    signed = {name: named for name, named in today.items() if "unrecognised" not in named.tags}
    signed |= {name: named for name in names if (named := classifier.by_the_user(name))}
    if not signed:
        return
    for gemm in audit.gemms:
        if named := signed.get(gemm.kernel or ""):
            gemm.executed, gemm.inferred = executed_precision(
                named.precision or UNKNOWN, gemm.dispatched, gemm.scaling
            )
            gemm.scaling = gemm.scaling or named.scaling
    _reassign(audit, signed, classifier)
    weigh_again(audit)


def _reassign(audit: Audit, signed: Mapping[str, KernelClass], classifier: Classifier) -> None:
    """Gives signed kernels their new roles, unless a range around them set the old one."""
    in_calls: Counter[tuple[int, str | None]] = Counter()
    for gemm in audit.gemms:
        in_calls[gemm.rank, gemm.kernel] += gemm.calls if gemm.dispatched else 0
    no_gemms = set()
    for kernel in audit.kernels:
        if not (named := signed.get(kernel.name)):
            continue
        key, was_unknown = (kernel.rank, kernel.name), "unrecognised" in kernel.tags
        role_of_name = "other" if was_unknown else classifier.built_in(kernel.name).role
        kernel.tags = " ".join(sorted(named.tags))
        if kernel.role != role_of_name or (kernel.role == "gemm" and in_calls[key]):
            continue
        if named.is_gemm and kernel.role != "gemm":
            gemm = Gemm(kernel.rank, None, "unknown", named.precision or UNKNOWN, kernel.calls)
            gemm.kernel, gemm.scaling = kernel.name, named.scaling
            gemm.gemm_us = round(kernel.total_us / max(kernel.calls, 1), 2)
            audit.gemms.append(gemm)
        elif not named.is_gemm:
            no_gemms.add(key)
        kernel.role = named.role
    kept = (gemm for gemm in audit.gemms if (gemm.rank, gemm.kernel) not in no_gemms)
    audit.gemms = sorted(kept, key=lambda gemm: gemm.rank)
