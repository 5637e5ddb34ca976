"""Tells what a look has found that the earlier ones had not, which may call for another."""

from collections.abc import Iterator

from .. import events
from ..events import Event


class Changes:
    def __init__(self) -> None:
        self._recipes: dict[tuple[int, str], str] = {}  # of each layer's passes, when they last ran
        self._newest: dict[str, int] = {}  # the layer of each name
        self._zero: events.Gradients | None = None  # the latest look's

    def add_earlier_zeros(self, found: list[Event]) -> bool:
        """Whether a gradient is zero that was not in the look before."""
        earlier = self._zero
        looks = [each for each in found if isinstance(each, events.Gradients)]
        states = (pair for each in looks for pair in each.states.items())
        zero = {id_: state for id_, state in states if state in events.ZEROS}
        self._zero = events.Gradients(zero)
        if earlier:
            found.insert(0, earlier)
        return not zero.keys() <= (earlier.states.keys() if earlier else set())

    def may_have_first_scales(self, found: list[Event], has_loaded: bool) -> bool:
        """Whether a layer is new to a recipe that may be delayed, or has loaded a state."""
        recipes: dict[tuple[int, str], str] = {}
        for site in (each for each in found if isinstance(each, events.Site)):
            recipe = events.delayable_recipe(site.backend, site.precision, site.scaling)
            key = site.layer, site.pass_
            recipes[key] = max(recipe, recipes.get(key, ""))
        known = {} if has_loaded else self._recipes
        self._recipes = known | recipes
        changed = {key[0] for key, recipe in recipes.items() if known.get(key, "") != recipe}
        return any(recipe and layer in changed for (layer, _), recipe in recipes.items())

    def replaced(self, found: list[Event]) -> Iterator[Event]:
        for layer in [each for each in found if isinstance(each, events.Layer)]:
            if layer.id > self._newest.setdefault(layer.module, layer.id):
                self._newest[layer.module] = layer.id
                yield events.Replaced(layer.module)
