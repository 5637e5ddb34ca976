"""Hugging Face's Trainer. Its precision is accelerate's."""

from typing import Any

from ..adapter import Adapter
from ..patching import Call
from ..protection.skipping import Saver


def _steps_to_go(call: Call) -> Any:
    state = call["state"] or call.args[0].state
    return state.max_steps - state.global_step


def _saved_control(call: Call) -> Any:
    if control := call["control"]:
        control.should_save = False
    return control


_CHECKPOINT = Saver(
    "Trainer's checkpoint",
    (
        "transformers.trainer:Trainer._save_checkpoint",
        "transformers.trainer_callback:CallbackHandler.on_save",  # callbacks upload it
    ),
    result=_saved_control,
    steps_to_go=_steps_to_go,
)
ADAPTER = Adapter(("transformers",), savers=[_CHECKPOINT])
