"""Constructed campaigns, for the charts."""

import io
import random

from fp4audit.render.document import Document
from fp4audit.render.html import page
from fp4audit.verdict.finding import Finding, Where
from fp4audit.watch.chart import sections
from fp4audit.watch.gauges import GAUGES
from fp4audit.watch.series import Episode, Mark, Point, Stretch

KINDS = ("self_attention.linear_qkv", "self_attention.linear_proj", "mlp.fc1", "mlp.fc2")
HARMED = "decoder.layers.2.mlp.fc1"


def campaign(blocks=4, looks=40, marks=12, is_noisy=False):
    """100,000 steps. Gradients of one layer are zeroed from the middle on."""
    draw, gap = random.Random(0), 100_000 // looks
    layers = [f"decoder.layers.{block}.{kind}" for block in range(blocks) for kind in KINDS]

    def value(name, layer, step):
        levels = GAUGES[name].levels
        if (name, layer) == ("zeroed", HARMED):
            return 0.1 if step >= 50_000 else 0.0
        if is_noisy:  # each look has another colour than the last
            return levels[step // gap % 4] * draw.uniform(0.9, 0.99)
        grown = 1 + 5 * step / 100_000 if layer.endswith("fc2") and name == "kurtosis" else 1
        return levels[0] * draw.uniform(0.8, 0.95) * grown**2

    points = [
        Point(step, step, {name: {x: value(name, x, step) for x in layers} for name in GAUGES})
        for step in range(0, gap * looks, gap)
        if not 70_000 < step < 80_000
    ]
    events = [
        Mark(100_000 * n // marks, "save" if n % 3 else "evaluation") for n in range(1, marks)
    ]
    events += [Mark(30_000, "restart"), Mark(30_000, "resume")]
    zeroed = Finding("zeroed-gradients", "gradients are zero", Where((HARMED,)), step=50_000)
    wrong = Finding("wrong-result", "wrong", Where((*layers[:2],)), severity="error", step=30_000)
    episodes = [Episode(zeroed, 47_500, points[-1].step), Episode(wrong, 27_500, 37_500, 40_000)]
    return points, events, episodes, [Stretch(70_000, 80_000, 3600)]


def page_of(*series):
    out = io.StringIO()
    parts = sections(*series)
    page.draw(Document("fp4audit watch", ["job"], None, "", parts, constructed="CONSTRUCTED"), out)
    return out.getvalue()
