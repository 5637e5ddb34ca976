"""The names of precisions and how they compare."""

UNKNOWN = "unknown"
MIXED = "mixed"
LOW = ("nvfp4", "mxfp4", "mxfp8", "fp8")
BITS = {"nvfp4": 4, "mxfp4": 4, "mxfp8": 8, "fp8": 8, "int8": 8}
BITS |= {"bf16": 16, "fp16": 16, "tf32": 32, "fp32": 32}


def is_low(precision: str | None) -> bool:
    return precision in LOW


def lowest(precisions: set[str]) -> str | None:
    """The narrowest low precision among these. Plain FP8 wins a tie, as MXFP8 also meets it."""
    return next((name for name in ("nvfp4", "mxfp4", "fp8", "mxfp8") if name in precisions), None)


def of_operands(a: str, b: str) -> str:
    """A GEMM's precision. Two narrow formats count as the wider: MXFP4 x MXFP8 is MXFP8."""
    if a == b:
        return a
    if UNKNOWN in (a, b):
        return UNKNOWN
    if not (is_low(a) and is_low(b)):
        return MIXED
    return "mxfp8" if {a, b} == {"mxfp4", "mxfp8"} else "fp8"


def falls_short(executed: str, requested: str) -> bool:
    """Whether a GEMM of known precision fails a request for low precision."""
    if not is_low(requested) or executed == requested:
        return False
    if executed == MIXED:
        return True
    if executed not in BITS:
        return False
    if requested == "fp8":
        return not is_low(executed)
    return BITS[executed] >= BITS[requested]


def executed_precision(
    named: str, dispatched: str | None, scaling: str | None = None
) -> tuple[str, bool]:
    """What ran, given the kernel's name and the operands, and whether the operands had to tell."""
    # Blackwell runs FP8 block scaling on its MXFP8 kernels, with each scale repeated.
    if (named, dispatched, scaling) == ("mxfp8", "fp8", "block"):
        return "fp8", False
    # MXFP8 operands cannot run on a per-tensor kernel; such a name just leaves out the scales.
    says_less = named == UNKNOWN or (named, dispatched) == ("fp8", "mxfp8")
    return (dispatched, True) if says_less and dispatched in BITS else (named, False)


def nominal_speed(precision: str) -> float:
    """Tensor-core throughput relative to BF16."""
    return 16 / BITS.get(precision, 16)
