"""What a preview saw of each linear layer of a process."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict

from fp4audit.attribution.sites import Sites
from fp4audit.audit.model import Layer, Previewed
from fp4audit.probe import events
from fp4audit.readers.run_folder import ProcessRecord


def previews(record: ProcessRecord, layers: dict[int, Layer]) -> Iterator[Previewed]:
    seen = {each.layer: each for each in record.of(events.Preview)}
    sites, steps = Sites(record, layers), len(record.of(events.Step))
    calls: dict[int, list[events.Site]] = defaultdict(list)
    for site in record.of(events.Site):
        if site.pass_ == "fprop" and site.layer in layers and layers[site.layer].kind == "linear":
            calls[site.layer].append(site)
    for number, own in calls.items():
        figures = asdict(seen.get(number, events.Preview(number)))
        del figures["layer"]
        largest = max(own, key=lambda site: site.m)
        yield Previewed(
            record.rank,
            layers[number].module,
            steps,
            largest.m,
            largest.groups,
            all(map(sites.is_forward_only, own)),
            **figures,
        )
