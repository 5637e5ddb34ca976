"""The weight gradients that quantization has set to zero, from all three passes of a layer."""

from collections.abc import Mapping

from fp4audit.audit.model import Numbers
from fp4audit.probe import events


def settle(row: Numbers, looks: Mapping[tuple[str, str], list[events.Numbers]]) -> None:
    """The probe measures all passes alike. This leaves each row the figures of its own pass.

    A channel that Fprop or Dgrad has silenced reaches Wgrad as zeros, so that the exact product
    lacks it too. Such blank values count, but no more of them than the silenced channels explain:
    the others are the model's own, such as those of a dead ReLU.
    """

    def most(pass_: str, name: str) -> float:
        own = looks.get((row.module, pass_), [])
        return max((look.figures.get(name) or 0 for look in own), default=0)

    if row.pass_ != "fprop":
        row.kurtosis = None
    if row.pass_ != "wgrad":
        row.zeroed = None
    elif row.zeroed is not None:
        silenced = most("fprop", "silenced") + most("dgrad", "silenced")
        row.zeroed = min(1.0, most("wgrad", "zeroed") + min(most("wgrad", "blank"), silenced))
