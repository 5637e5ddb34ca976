"""The figures that follow from a record: what every view of a benchmark shows.

Times are microseconds. Recipes are keys of `recipes.RECIPES`, and come in its order.
"""

from dataclasses import dataclass, field

from fp4audit.bench.record import Record, Shape
from fp4audit.figures.pace import Range


@dataclass(frozen=True)
class Caution:
    """Dimensions that some recipes refuse, or serve by a slow path."""

    recipes: tuple[str, ...]
    raises: bool
    message: str


@dataclass(frozen=True)
class Figure:
    """One recipe in one mode, for a shape or for a whole layer or model."""

    recipe: str
    mode: str
    pass_us: dict[str, float]  # fprop, dgrad and wgrad
    spread: float  # half the range of the rounds, as a share of their median
    tflops: float
    peak_share: float | None
    speedup: dict[str, float]  # over each recipe of the same mode, "bf16" among them
    fprop_speedup: dict[str, float]  # the same for Fprop alone
    over_best_fp8: float | None
    quantize_us: float | None  # autocast less pre-quantized; only in autocast mode
    dgrad_to_fprop: float | None
    confirmed: bool  # the kernels' names show the precision
    in_bf16: tuple[str, ...] = ()  # in a total, the shapes that this recipe could not run

    @property
    def total_us(self) -> float:
        return sum(self.pass_us.values())


@dataclass
class ShapeResult:
    shape: Shape
    cautions: list[Caution] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)  # for one call of each pass
    problems: list[str] = field(default_factory=list)  # what was not timed, and why
    recommended: str | None = None
    reason: str | None = None
    flag: str | None = None  # why the recipe that wins the model does not pay here


@dataclass(frozen=True)
class KernelMatch:
    """A kernel of the audited job against cuBLAS on the same shape, in the same precision."""

    shape: str
    pass_: str
    recipe: str
    kernel: str | None
    job_us: float
    cublas_us: float
    same_kernel: bool  # then the two differ by clocks and data only

    @property
    def share_of_cublas(self) -> float:
        return self.cublas_us / self.job_us


@dataclass(frozen=True)
class Campaign:
    total_steps: int
    gpus: int | None = None  # None means as many as the audited job had
    gpu_hour_price: float | None = None


@dataclass(frozen=True)
class Projection:
    """An estimate of the job's whole step under a recipe. BF16's is the measured step."""

    recipe: str
    step_us: Range
    speedup: float
    limited_by: str  # gpu or host
    hours: Range | None = None
    gpu_hours: Range | None = None
    cost: Range | None = None


@dataclass
class BenchResult:
    record: Record
    shapes: list[ShapeResult]
    layer: list[Figure] = field(default_factory=list)  # the mean transformer layer, if there is one
    model: list[Figure] = field(default_factory=list)  # all GEMMs of the model, or of a job's step
    winners: dict[str, str] = field(default_factory=dict)  # the fastest recipe of each mode
    kernels: list[KernelMatch] = field(default_factory=list)
    projections: list[Projection] = field(default_factory=list)
    campaign: Campaign | None = None
    recommended: str | None = None
    advice: str | None = None
    notes: list[str] = field(default_factory=list)
