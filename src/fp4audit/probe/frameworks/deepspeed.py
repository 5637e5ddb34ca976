"""DeepSpeed's engine."""

from ..adapter import Adapter
from ..patching import Call
from ..protection.remote_files import is_remote
from ..protection.skipping import Saver


def _tagged_folder(call: Call) -> str:
    tag = call["tag"] or f"global_step{call.args[0].global_steps}"
    return f"{call['save_dir']}/{tag}"


_CHECKPOINT = Saver(
    "DeepSpeed's checkpoint",
    ("deepspeed.runtime.engine:DeepSpeedEngine.save_checkpoint",),
    result=lambda _call: True,
    may_write=lambda call: not is_remote(call["save_dir"]),
    needs_peers=True,
    folder=_tagged_folder,
)
ADAPTER = Adapter(("deepspeed",), savers=[_CHECKPOINT])
