"""What a process's call sites tell together: which of them train, and which began late."""

from collections.abc import Iterator

from fp4audit.audit.model import Layer
from fp4audit.probe.events import ZERO_SHARD, Reached, Site
from fp4audit.readers.run_folder import ProcessRecord


class Sites:
    def __init__(self, record: ProcessRecord, layers: dict[int, Layer]) -> None:
        sites, self._layers = record.of(Site), layers
        self._has_gradients = any(layer.gradient for layer in layers.values())
        seen = {_occasion(site) for site in sites if site.pass_ not in ("fprop", "recompute")}
        reached = record.of(Reached)
        nodes = [{(*each, False) for each in node.layers} for node in reached if node.is_sure]
        self._doubtful = {each for node in reached for each in node.layers}
        # Where some of a node's backward GEMMs were seen, its other layers have none.
        self._followed = seen.union(*filter(seen.isdisjoint, nodes))
        training = [site for site in sites if not self.is_forward_only(site)]
        usual = set(map(_way, training))
        # An evaluation that runs as training does tells nothing new, and would blur its figures.
        self.by_id = {
            site.id: site
            for site in sites
            if not (self.is_forward_only(site) and _way(site) in usual)
        }
        self._first_steps: dict[tuple[int, str], dict[str, int]] = {}
        for site in training:
            steps = self._first_steps.setdefault((site.layer, site.pass_), {})
            steps.setdefault(site.precision, site.step or 0)

    def is_forward_only(self, site: Site) -> bool:
        """Whether no backward pass followed a site, and a sign shows that none was meant to."""
        layer = self._layers.get(site.layer)
        # ZeRO and FSDP1 give zeros to a weight that has no gradient.
        is_idle = layer is not None and (
            layer.frozen or (self._has_gradients and layer.gradient in (None, ZERO_SHARD))
        )
        has_sign = site.no_grad or site.evaluating or is_idle
        return has_sign and bool(self._followed) and _occasion(site) not in self._followed

    def may_train(self, site: Site) -> bool:
        """Whether such a site may have a Dgrad after all, in a kernel that was not seen."""
        is_reached = not site.no_grad and (site.layer, site.evaluating) in self._doubtful
        return is_reached and self.is_forward_only(site)

    def key(self, site: Site) -> tuple[object, ...]:
        """What the sites of one row share. An expert's token count changes from call to call."""
        features = site.m if site.pass_ == "wgrad" else site.k, site.n
        return *_way(site), features, site.scope.state, site.lacks, self.is_forward_only(site)

    def new_after_the_trace(self, traced: list[Site]) -> Iterator[Site]:
        known = {(_way(site), self.is_forward_only(site)) for site in traced}
        for site in self.by_id.values():
            if site.untraced and (_way(site), self.is_forward_only(site)) not in known:
                yield site

    def changed_in(self, site: Site) -> int | None:
        """The step in which a pass that ran in another precision first ran in this one."""
        steps = self._first_steps.get((site.layer, site.pass_), {})
        step = steps.get(site.precision, 0)
        return step if step > min(steps.values(), default=0) else None


def _occasion(site: Site) -> tuple[int, bool, bool]:
    return site.layer, site.evaluating, site.no_grad


def _way(site: Site) -> tuple[int, str, str]:
    return site.layer, site.pass_, site.precision
