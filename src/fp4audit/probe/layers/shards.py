"""Where a rank keeps its part of a weight and its gradient, once ZeRO or FSDP1 has taken them.

Their own readers would communicate or move data, so this reads what they read.
"""

from typing import Any

_PARTITIONS = "_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition"


def is_partitioned(weight: Any) -> bool:
    """Whether ZeRO 3 trains it."""
    return getattr(weight, "_z3_optimizer", None) is not None


def partition_of(weight: Any) -> Any:
    """This rank's part of the sum under ZeRO 3. None if the next pass will write over that."""
    zero = weight._z3_optimizer
    # Newer releases count a pass only as the next one begins.
    has_passed = zero.micro_step_id or getattr(zero, "_epilogue_ran_this_backward", False)
    return getattr(zero, _PARTITIONS, {}).get(weight.ds_id) if has_passed else None
