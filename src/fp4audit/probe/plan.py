"""What the probe is told to do, and the environment through which it is told."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from .folders import DIVERTED

PLAN_VARIABLE = "FP4AUDIT_PLAN"
TRAINER_VARIABLE = "FP4AUDIT_TRAINER"  # a watched process's pid, so that its children are not
# Where launchers put the rank and the size of the world.
RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
# The job's own MLflow server, from which it may still download.
MLFLOW_SERVER = "FP4AUDIT_MLFLOW_SERVER"


def offline_variables(folder: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """What to add to a job's environment, so that its trackers stay offline."""
    variables = {
        "WANDB_MODE": "disabled" if environment.get("WANDB_MODE") == "disabled" else "offline",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_TRACKING_URI": (folder.absolute() / DIVERTED / "mlflow").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "COMET_START_ONLINE": "0",
        "CLEARML_OFFLINE_MODE": "1",
        "NEPTUNE_MODE": "debug" if environment.get("NEPTUNE_MODE") == "debug" else "offline",
    }
    server = environment.get("MLFLOW_TRACKING_URI")
    if server and not server.startswith(variables["MLFLOW_TRACKING_URI"]):
        variables[MLFLOW_SERVER] = server
    return variables


@dataclass(frozen=True)
class Plan:
    folder: str
    profiler: str
    warmup: int = 3
    steps: int = 5
    untraced: int = 3
    step_on: str | None = None
    references: bool = True
    wraps_launcher: bool = True  # false if a launcher started one fp4audit for each rank
    preview: str | None = None  # the recipe to emulate, in one step and under no profiler
    numerics: bool = False
    # In a rehearsal: the rank that runs alone, and the folder of what other ranks sent.
    rank: int | None = None
    world_size: int | None = None
    mail: str | None = None
    protected: bool = False  # nothing that the job writes is to last
    # The limits of the timing that follows the inspected step.
    further_steps: int = 0
    further_s: float = 10
    every: int = 0  # under `watch`: the most steps from one look to the next
    expect: str | None = None  # for the verdict on a kept run; the probe has no use for it

    @property
    def last_traced_step(self) -> int:
        return self.warmup + self.steps

    @property
    def total_steps(self) -> int:
        if self.preview:
            return 1
        # Looking at gradients costs time, so it gets a step of its own.
        return self.last_traced_step + self.untraced + 1

    @property
    def most_steps(self) -> int:
        return self.total_steps + self.further_steps

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def decode(cls, text: str) -> "Plan":
        return cls(**json.loads(text))
