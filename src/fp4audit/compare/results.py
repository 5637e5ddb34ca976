"""What every view of a comparison shows. Times are microseconds for one step."""

import math
from dataclasses import dataclass, field

from fp4audit.policy.settings import Settings
from fp4audit.verdict.judge import Judgement


@dataclass(frozen=True)
class PassError:
    """The errors of one pass, over a run's quantized layers."""

    median: float
    worst: float
    recipe: float  # what its recipe gives the worst layer
    module: str


@dataclass(frozen=True)
class Side:
    """One of the two runs."""

    name: str  # its path
    command: str | None
    gpu: str | None
    work_shares: dict[str, float]  # of GEMM work in each precision, the largest first
    step_us: float | None
    losses: dict[int, float]  # by step
    constructed: str | None
    gradient_norms: dict[int, float] = field(default_factory=dict)  # by step
    errors: dict[str, PassError] = field(default_factory=dict)  # by pass
    numbers_judged: float | None = None  # the share of the quantized work that `errors` covers
    step_spread: float | None = None  # how far `step_us` may be off either way, as a share of it


@dataclass(frozen=True)
class StepPart:
    """A share of the step. A waterfall's parts add up to each run's whole step."""

    key: str  # kernels, quantization, high-precision, other or idle
    title: str
    base_us: float
    candidate_us: float
    speedup_so_far: float | None  # of this part together with those before it
    parts: tuple["StepPart", ...] = ()  # which add up to it

    @property
    def change_us(self) -> float:
        return self.candidate_us - self.base_us


@dataclass(frozen=True)
class KernelChange:
    """All variants of a kernel."""

    name: str
    role: str
    base_us: float
    candidate_us: float

    @property
    def change_us(self) -> float:
        return self.candidate_us - self.base_us

    @property
    def change(self) -> str:
        if not (self.base_us and self.candidate_us):
            return "went" if self.base_us else "appeared"
        return "grew" if self.change_us > 0 else "shrank"


@dataclass(frozen=True)
class LayerChange:
    """Layers that changed alike. Times are their sum."""

    modules: tuple[str, ...]
    base: str  # "BF16", "FP8 current", "FP8 current / BF16" where passes differ, or "absent"
    candidate: str
    base_us: float
    candidate_us: float
    speedup: float | None  # None for unequal work
    with_casts: bool  # compiled ones belong to no single layer

    @property
    def changed_precision(self) -> bool:
        return self.base != self.candidate


@dataclass(frozen=True)
class Peak:
    meter: str  # allocator or NVML
    base_bytes: int
    candidate_bytes: int

    @property
    def saved_bytes(self) -> int:
        return self.base_bytes - self.candidate_bytes


@dataclass(frozen=True)
class Memory:
    """Two runs' memory. Savings are positive where the candidate needs less."""

    peaks: tuple[Peak, ...]
    weights_saved_bytes: int | None  # predicted from the formats; None if it cannot be
    inputs_saved_bytes: int | None
    least_saved_bytes: int | None = None  # the part of their sum that a peak must show

    @property
    def predicted_bytes(self) -> int | None:
        if self.weights_saved_bytes is None or self.inputs_saved_bytes is None:
            return None
        return self.weights_saved_bytes + self.inputs_saved_bytes


@dataclass(frozen=True)
class LayerGradient:
    """A layer's gradient against the base's, on the rank where they differ most."""

    module: str  # with * for the number of an expert
    rank: int
    error: float  # the length of their difference, over that of the base's
    gain: float  # how much of the base's it holds
    length: float  # over that of the base's
    stands_out: bool


@dataclass(frozen=True)
class Gradients:
    step: int | None = None  # None if they are not compared
    common_factor: float | None = None  # which all layers share; errors and gains are without it
    median_error: float | None = None
    layers: tuple[LayerGradient, ...] = ()
    left_out: tuple[str, ...] = ()
    why_not: str | None = None  # what stood against all steps, or against those after `step`


@dataclass
class Comparison(Judgement):
    base: Side
    candidate: Side
    waterfall: list[StepPart]  # empty if either run lacks timed steps
    layers: list[LayerChange]  # changes of precision first, then by time gained or lost
    memory: Memory
    max_slowdown: float | None = None  # percent
    settings: Settings = field(default_factory=Settings)
    warnings: list[str] = field(default_factory=list)  # why the runs may not be comparable
    kernels: list[KernelChange] = field(default_factory=list)  # the largest change first
    notes: list[str] = field(default_factory=list)
    unequal_work: list[str] = field(default_factory=list)  # what differs; there is no speedup then
    has_comparable_steps: bool = False  # steady, of equal work and on one kind of GPU
    # What may be less work rather than more speed, with the time that it saves.
    doubtful_savings: dict[str, float] = field(default_factory=dict)
    gradients: Gradients = field(default_factory=Gradients)
    step_on_a_faster_host_us: float | None = None  # the candidate's, if it launches no more

    def __post_init__(self) -> None:
        super().__init__(self.settings, has_layers=True)

    @property
    def speedup(self) -> float | None:
        base, candidate = self.base.step_us, self.candidate.step_us
        return base / candidate if base and candidate and not self.unequal_work else None

    @property
    def spread(self) -> float | None:
        """How far the ratio of the two steps may be off either way, as a share of it."""
        known = [x.step_spread for x in (self.base, self.candidate) if x.step_spread is not None]
        return math.hypot(*known) if known else None
