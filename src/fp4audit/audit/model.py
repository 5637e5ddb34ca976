"""What a run did, as plain facts. Judging them is the checks' job.

Each class is a table of the audit file, and each field a column. Times are microseconds. A table or
column that the first format lacked follows the others, with a default and the format that added it.
A `window` is the number of the probe's window that a row comes from, counted from 1.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

PASSES = ("fprop", "recompute", "dgrad", "wgrad", "unknown")
ROLES = ("gemm", "quantization", "attention", "communication", "optimizer", "other")
OPERANDS = {
    "fprop": ("input", "weight"),
    "dgrad": ("gradient", "weight"),
    "wgrad": ("gradient", "input"),
}
ON_HOST = "c10d on the CPU"  # the transport of collectives that launch no kernel
UNKNOWN_KERNELS = "unknown kernels"  # the topic of what is said of kernels without a signature
# The topics of a job's early end: by a cause of its own, or because a peer had gone.
EARLY_END, LOST_PEER = "early end", "lost peer"
LOST_SUM = "lost sum"  # the topic of a gradient whose way to the optimizer is not known
_V2, _V3, _V4, _V5, _V6 = ({"since": number} for number in (2, 3, 4, 5, 6))


@dataclass(slots=True)
class Run:
    """The job as a whole."""

    source: str  # "probe" for a run of `check`; otherwise the kind of file that was read
    command: str | None = None  # or the name of that file
    profiler: str | None = None
    created: str | None = None
    gpu: str | None = None
    compute_capability: str | None = None
    world_size: int | None = None
    versions: dict[str, str] = field(default_factory=dict)
    # The environment's variables that bear on precision, or name the launch.
    settings: dict[str, str] = field(default_factory=dict)
    constructed: str | None = None  # how, if this is not a recording of a real run
    gpu_bytes: int | None = field(default=None, metadata=_V3)

    @property
    def is_probed(self) -> bool:
        """Whether it has what only the probe records: layers, steps and recipes."""
        return self.source == "probe"


@dataclass(slots=True)
class Rank:
    """One training process. Kernel calls and times are totals over its judged window."""

    rank: int
    steps: int = 0  # whole steps after warm-up; 0 means that the window is the entire trace
    window_us: float | None = None
    busy_us: float | None = None  # with at least one kernel running
    allocator_peak_bytes: int | None = None
    nvml_peak_bytes: int | None = None
    shares_gpu: bool = field(default=False, metadata=_V2)  # with another process, while measured
    # Of its GEMMs, those that the GPU waited for; and of its idle time, that before a cast.
    late_launch_share: float | None = field(default=None, metadata=_V3)
    cast_idle_share: float | None = field(default=None, metadata=_V3)

    @property
    def step_busy_us(self) -> float:
        """The busy time in one step, or in the whole trace where it has none."""
        return (self.busy_us or 0.0) / (self.steps or 1)


@dataclass(slots=True)
class Step:
    rank: int
    step: int
    phase: str  # warmup, measured, untraced or inspected
    duration_us: float | None = None
    loss: float | None = None  # the sum of the scalars that backward was called on
    gradient_norm: float | None = field(default=None, metadata=_V3)  # of its linear layers
    window: int | None = field(default=None, metadata=_V4)
    backward_passes: int | None = field(default=None, metadata=_V4)  # where GEMMs were counted


@dataclass(slots=True)
class Layer:
    """An owner of GEMMs. A rank's layers are in the order of their first call."""

    rank: int
    module: str
    kind: str  # linear, product (of two activations) or optimizer
    type: str | None = None
    in_features: int | None = None
    out_features: int | None = None
    coarse: bool = False  # stands for all layers of one shape in a compiled region
    maps_to_vocabulary: bool = False
    maps_to_experts: bool = False
    converted: str | None = None  # the precision that its class or its weight is made for
    quantized_weight: bool = False
    emulated: bool = False
    declared: str | None = None  # the precision that a framework setting gives this very layer
    declared_by: str | None = None
    gradient: str | None = None  # alive, zero, zero-shard or non-finite
    declared_passes: str = field(default="", metadata=_V2)  # `declared` is only for these
    unconfigured: bool = field(default=False, metadata=_V2)  # its framework was given no format
    frozen: bool = field(default=False, metadata=_V2)
    stage: int | None = field(default=None, metadata=_V2)  # of a pipeline that may reuse names
    # The step of the first look from which its gradient stayed non-finite.
    non_finite_step: int | None = field(default=None, metadata=_V4)


@dataclass(slots=True)
class Gemm:
    """All GEMMs of one layer, pass and precision. Times are the median for one call."""

    rank: int
    module: str | None
    pass_: str
    executed: str
    calls: int
    m: int | None = None
    k: int | None = None
    n: int | None = None
    groups: int = 1  # a grouped or batched call counts once, with the tokens of all groups
    dispatched: str | None = None
    operands: str | None = None
    scaling: str | None = None
    kernel: str | None = None
    inferred: bool = False  # the kernel's name shows no type, so `dispatched` stands in
    gemm_us: float | None = None
    spread_us: float | None = None  # the interquartile range of gemm_us
    quantize_us: float | None = None  # the casts that this pass launches
    bf16_us: float | None = None  # the same GEMM timed in BF16
    quantized_us: float | None = None  # and, with its casts, in the job's recipe
    weight_casts: int = 0  # calls for which the weight was quantized anew
    slow_cast: str | None = None  # a quantization kernel of a slow path
    backend: str | None = None  # te, torch, triton or emulated
    source: str | None = None  # the user's line that ran the forward pass
    autocast: str | None = None  # the state of te.autocast there
    autocast_source: str | None = None
    recipe: str | None = None
    backward_override: str | None = None
    recomputed: bool = False  # its forward pass was a recomputation
    captured: bool = False  # in a CUDA graph
    evaluating: bool = field(default=False, metadata=_V2)  # its module was in eval mode
    forward_only: bool = field(default=False, metadata=_V2)  # in a job that trains other passes
    overlapped: bool = field(default=False, metadata=_V2)  # it ran beside communication
    since_step: int | None = field(default=None, metadata=_V2)  # before, in another precision
    untraced: bool = field(default=False, metadata=_V2)  # seen only after the trace had ended
    # The parts of the NVFP4 recipe that its quantizers left out, separated by spaces.
    lacks: str | None = field(default=None, metadata=_V3)
    window: int | None = field(default=None, metadata=_V4)
    # It is `forward_only`, but a kernel that the probe cannot see may run its Dgrad.
    may_train: bool = field(default=False, metadata=_V4)
    output_type: str | None = field(default=None, metadata=_V6)

    @property
    def lost_its_layer(self) -> bool:
        """Whether the probe saw it called or captured, but did not record whose it is."""
        return self.module is None and bool(self.backend or self.captured)

    @property
    def flops(self) -> int | None:
        """The operations of one call."""
        return 2 * self.m * self.k * self.n if self.m and self.k and self.n else None

    @property
    def base_pass(self) -> str:
        """Its pass, with a recomputation counted as the Fprop whose work it is."""
        return "fprop" if self.pass_ == "recompute" else self.pass_

    @property
    def forward_shape(self) -> tuple[int | None, int | None, int | None]:
        """Tokens, inputs and outputs of the layer, whichever pass this is."""
        if self.pass_ == "dgrad":
            return self.m, self.n, self.k
        if self.pass_ == "wgrad":
            return self.k, self.m, self.n
        return self.m, self.k, self.n

    @property
    def total_gemm_us(self) -> float:
        return self.calls * (self.gemm_us or 0.0)

    @property
    def total_quantize_us(self) -> float:
        return self.calls * (self.quantize_us or 0.0)


@dataclass(slots=True)
class Kernel:
    rank: int
    name: str
    role: str
    calls: int
    total_us: float
    tags: str = ""  # those of its signature, separated by spaces
    # Its share of the GPU's busy time. Communication has none while anything else runs.
    # None where the rank has no communication.
    exposed_us: float | None = field(default=None, metadata=_V2)


@dataclass(slots=True)
class Request:
    """A sign that the job asked for low precision."""

    precision: str
    # framework, recipe, converted, unused-recipe, default-recipe, or earlier in a watched campaign
    origin: str
    detail: str
    source: str | None = None


@dataclass(slots=True)
class Recipe:
    """A recipe of Transformer Engine or torchao that was in force."""

    name: str
    precision: str | None = None
    scaling: str | None = None
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class Attention:
    """A way in which Transformer Engine's fused attention was called."""

    rank: int
    pass_: str
    fp8: bool
    requested: bool  # the recipe in force asked for FP8 attention


@dataclass(slots=True)
class Sample:
    """A reading of NVML."""

    rank: int
    seconds: float  # since the job started
    phase: str
    process_bytes: int | None = None
    device_bytes: int | None = None
    sm_mhz: int | None = None
    watts: float | None = None
    throttled: str = ""  # reasons, separated by commas


@dataclass(slots=True)
class LogLine:
    kind: str
    text: str
    count: int = 1


@dataclass(slots=True)
class Gap:
    """Evidence that is missing. An audit with a gap cannot pass."""

    message: str
    fix: str | None = None
    topic: str | None = field(default=None, metadata=_V4)  # of one that may be worked out anew
    time: float | None = field(default=None, metadata=_V4)  # of a job's early end, in Unix seconds


@dataclass(slots=True)
class Note:
    """Something that the reader should know and that changes no verdict."""

    message: str
    # Of the note on what the job tried to change: a change of guard/orders.py for each name.
    attempts: dict[str, str] = field(default_factory=dict, metadata=_V4)
    topic: str | None = field(default=None, metadata=_V4)  # as of a gap


@dataclass(slots=True)
class UnusedWeight:
    """A module with a weight matrix that no known GEMM used."""

    rank: int
    module: str


@dataclass(slots=True)
class Option:
    """A framework's setting that advice has to take into account."""

    name: str
    value: str


# Whether `check` was to look at the numbers. The audits of several nodes may bring both rows.
NUMBERS_ASKED = {True: Option("fp4audit.numerics", "on"), False: Option("fp4audit.numerics", "off")}
EXPECT_OPTION = "fp4audit.expect"  # holds the `--expect` of its check
JUST_RESUMED = Option("fp4audit.resumed", "on")  # of a look in the first steps after a load


@dataclass(slots=True)
class Selector:
    """A pattern in a framework's own settings. One that matched a layer has a row that says so."""

    pattern: str
    origin: str
    matched: bool


@dataclass(slots=True)
class Numbers:
    """A sample of a quantized GEMM's result. Errors are relative, in the Frobenius norm."""

    rank: int
    module: str
    pass_: str
    unjudged: str | None = None  # a key in rules/numerics.toml: why all or some calls lack figures
    error: float | None = None  # against the exact product of the high-precision operands
    recipe_error: float | None = None  # of the recipe, emulated with fresh scales
    scaled_error: float | None = None  # emulated with the job's scales, if each tensor has one
    gain: float | None = None  # the result's projection on the exact product
    drift: float | None = None  # the most that fast FP8 accumulation may add to the error
    staleness: float | None = None  # a cached weight's error over that of a new cast
    # Of the two operands in OPERANDS. Shares are of the nonzero values or rows.
    left_flushed: float | None = None  # in Wgrad, only values that weigh in their channel's sum
    left_clipped: float | None = None
    left_lost: float | None = None  # rows with an error of over a half
    left_headroom: float | None = None  # the most that its scale can hold, over its amax
    left_scale: float | None = None
    right_flushed: float | None = None
    right_clipped: float | None = None
    right_lost: float | None = None
    right_headroom: float | None = None
    right_scale: float | None = None
    lone_hadamard: bool = False  # the quantizer of just one operand applies the transform
    window: int | None = field(default=None, metadata=_V4)
    # The share of a kept copy of the weight that a new cast, or in Dgrad a new transpose, lacks.
    outdated: float | None = field(default=None, metadata=_V5)
    # In compiled code: the distance of the real result from that of the same code, uncompiled.
    compiled_error: float | None = field(default=None, metadata=_V5)
    compiled_noise: float | None = field(default=None, metadata=_V5)  # what rounding makes of that
    # The share of the step's calls that were looked at, if that was not all of them.
    seen_share: float | None = field(default=None, metadata=_V6)
    kurtosis: float | None = field(default=None, metadata=_V6)  # of a Fprop's input
    # The share of a Wgrad's values that are zero where the exact product's are not.
    zeroed: float | None = field(default=None, metadata=_V6)

    @property
    def operands(self) -> tuple["Operand", "Operand"]:
        left, right = (
            Operand(name, *(getattr(self, f"{side}_{figure}") for figure in Operand._fields[1:]))
            for side, name in zip(("left", "right"), OPERANDS[self.pass_], strict=True)
        )
        return left, right


class Operand(NamedTuple):
    name: str
    flushed: float | None
    clipped: float | None
    lost: float | None
    headroom: float | None
    scale: float | None


@dataclass(slots=True)
class Update:
    """What became of the weights of a layer with gradients, from warm-up to the end of the run."""

    rank: int
    module: str
    changed: float  # the share of a sample of them
    # Who holds them: an optimizer; one that is `rounding` its updates into 8 bits or fewer; one
    # that trains a `copy`, such as master weights; or none.
    holder: str
    learning_rate: float  # in the last step: of their group, the slowest copy, or else any
    copies_moved: float | None = None  # relative to their size
    window: int | None = field(default=None, metadata=_V4)


@dataclass(slots=True)
class Accumulation:
    """A sample of a weight's gradient in one step. Figures are relative to the sum of its terms."""

    rank: int
    module: str
    calls: int
    strayed: float | None = None  # what its additions lost or made up
    carried: float | None = None  # what it held before the first
    rounding: float | None = None  # what adding the same terms in its type loses
    overwrites: bool = False  # a Wgrad writes over the sum, rather than add to it
    # Of the gradient that the optimizer gets, in a job of one rank. With several, a sum that was
    # emptied has a `last_error` of 0, and an `error` only if it is known to be lost.
    gain: float | None = None  # the factor that fits best, as of loss scaling or clipping
    error: float | None = None  # what that leaves unexplained, relative to this gradient
    last_error: float | None = None  # the same against the last term alone


@dataclass(slots=True)
class Weights:
    """A sample of a quantized layer's weights, just before the last step's update."""

    rank: int
    module: str
    norm: float
    # Checksums, by which ranks are compared: of the values, of the bytes that hold them if they
    # are stored quantized, and of their gradient unless that is all zero.
    values: int
    stored: int | None = None
    gradient: int | None = None
    astray: float | None = None  # the share that is no rounding of its master, if one was found
    master_error: float | None = None  # the relative distance from that master
    lacks_gradient: bool = False  # an optimizer holds them, and they have none


@dataclass(slots=True)
class Sketch:
    """Seeded random projections of a layer's gradient and weights, before a step's update."""

    rank: int
    module: str
    step: int
    gradient: str
    weights: str
    data: str | None = None  # tells whether two runs gave this step the same data


@dataclass(slots=True)
class Collective:
    """All collectives of one kind and layer. Calls, bytes and times are totals over `steps`."""

    rank: int
    op: str | None
    purpose: str  # weights, activations, gradients, expert tokens, pipeline, scales or other
    calls: int
    steps: int  # 0 means the entire trace
    bytes: int | None = None  # of the whole tensor; None where they could not be counted
    bits: int | None = None
    type: str | None = None
    group_size: int | None = None
    transport: str = "c10d"
    scheme: str | None = None  # the kind of parallelism, where advice depends on it
    module: str | None = None  # with a * in place of each of `blocks`
    blocks: str = ""  # numbers, separated by spaces
    total_us: float | None = None
    exposed_us: float | None = None  # while nothing was computed
    group_stride: int | None = None  # the distance between its group's first two ranks
    window: int | None = field(default=None, metadata=_V4)

    @property
    def modules(self) -> list[str]:
        if not self.module:
            return []
        return [self.module.replace("*", n, 1) for n in self.blocks.split()] or [self.module]

    def per_step(self, total: float | None) -> float:
        return (total or 0) / (self.steps or 1)


@dataclass(slots=True)
class Timeline:
    """One step of a rank in slots of equal length, with a letter of `lanes.py` for each."""

    rank: int
    step: int
    duration_us: float
    compute: str
    communication: str


@dataclass(slots=True)
class IdleTime:
    """A part of the time in a step for which a rank's GPU had nothing to do."""

    rank: int
    cause: str
    step_us: float
    source: str | None = None  # the job's line that is responsible


@dataclass(slots=True)
class RehearsedRank:
    """A rank that a rehearsal was to run, or that is a stage of a pipeline. A real run has none."""

    number: int  # no `rank`, as those are all of ranks that ran
    meant: bool
    stage: int | None = None  # where the framework declares it


@dataclass(slots=True)
class Previewed:
    """What a recipe would do to a linear layer. Sizes are sums of squares."""

    rank: int
    module: str
    steps: int  # that the job took
    most_rows: int  # of its largest call
    groups: int
    forward_only: bool
    tokens: int
    seen_tokens: int  # those that were emulated
    gradient: float  # the size of its output's gradient
    seen_gradient: float
    impact: float  # the size of the seen tokens' changes in the loss
    loss_unit: float  # if it gives logits: labels, times the square of one's weight in the loss
    errors: dict[str, list[float]]  # by pass: the size of the error, and of the exact product
    is_of_labels: bool  # its output's gradient is like that of cross-entropy
    looks_fresh: bool
    unseen: str | None  # why a call could not be seen: a table of rules/preview.toml
    path_in_stage: str | None  # where a pipeline stage numbers its blocks from 0


# The option that holds the recipe of a preview.
PREVIEW = "fp4audit.preview"


@dataclass
class Audit:
    run: Run
    ranks: list[Rank] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    gemms: list[Gemm] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    recipes: list[Recipe] = field(default_factory=list)
    attention: list[Attention] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    log_lines: list[LogLine] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    # The format of the oldest file that this was read from; None if it was made just now.
    format: int | None = None
    unused_weights: list[UnusedWeight] = field(default_factory=list, metadata=_V2)
    options: list[Option] = field(default_factory=list, metadata=_V2)
    selectors: list[Selector] = field(default_factory=list, metadata=_V2)
    numerics: list[Numbers] = field(default_factory=list, metadata=_V3)
    updates: list[Update] = field(default_factory=list, metadata=_V3)
    collectives: list[Collective] = field(default_factory=list, metadata=_V3)
    timelines: list[Timeline] = field(default_factory=list, metadata=_V3)
    rehearsal: list[RehearsedRank] = field(default_factory=list, metadata=_V3)
    previews: list[Previewed] = field(default_factory=list, metadata=_V4)
    accumulations: list[Accumulation] = field(default_factory=list, metadata=_V5)
    weights: list[Weights] = field(default_factory=list, metadata=_V5)
    sketches: list[Sketch] = field(default_factory=list, metadata=_V5)
    idle_times: list[IdleTime] = field(default_factory=list, metadata=_V6)

    @property
    def previewed_recipe(self) -> str | None:
        return next((option.value for option in self.options if option.name == PREVIEW), None)

    @property
    def has_all_ranks(self) -> bool:
        return len(self.ranks) >= (self.run.world_size or 1)

    def has_measured(self, steps: int) -> bool:
        """Whether some rank was recorded, and each for at least so many steps."""
        return bool(self.ranks) and all(rank.steps >= steps for rank in self.ranks)

    def add_remarks(self, remarks: Iterable[Gap | Note]) -> None:
        for remark in remarks:
            if isinstance(remark, Gap):
                self.gaps.append(remark)
            else:
                self.notes.append(remark)


# Every rank reports these alike.
SHARED_TABLES = (
    "requests",
    "recipes",
    "log_lines",
    "gaps",
    "notes",
    "options",
    "selectors",
    "rehearsal",
)


def add_new(audit: Audit, part: Audit, tables: Iterable[str] = SHARED_TABLES) -> None:
    """Add the rows of `part` that `audit` lacks. Rows are not hashable."""
    for table in tables:
        known = set(map(repr, getattr(audit, table)))
        getattr(audit, table).extend([r for r in getattr(part, table) if repr(r) not in known])
