"""Constructed campaigns: real looks of one rank, handed in for other steps, ranks and launches."""

import gzip
import random
import shutil
from dataclasses import replace

from support import ROOT

from fp4audit.capture.run_folder import decode_event
from fp4audit.probe.events import EVALUATION, SAVE
from fp4audit.probe.folders import INBOX
from fp4audit.watch.campaign import Campaign
from fp4audit.watch.folder import Manifest, WatchFolder
from fp4audit.watch.gauges import GAUGES
from fp4audit.watch.series import Point

STORED = ROOT / "tests" / "data" / "formats" / "v1.watch.tar.xz"
EPOCH = 1.8e9


def stored_looks(folder):
    """The stored folder's unjudged looks: a healthy one, and one with `layers.1` in FP32."""
    shutil.unpack_archive(STORED, folder)
    files = (next(folder.glob(f"*/{INBOX}/*-step{step}-*")) for step in (61, 51))
    return [read(file) for file in files]


def read(file):
    return list(map(decode_event, gzip.decompress(file.read_bytes()).splitlines()))


class Job:
    """Takes one step a second."""

    def __init__(self, folder, every=10, ranks=1, **settings):
        self.folder, self.every, self.ranks = WatchFolder(folder), every, ranks
        self.folder.prepare(Manifest("python constructed.py", **settings))
        self.time, self.step = EPOCH, 0
        self.restart(1)

    def restart(self, step):
        self.time += 100
        self.started, self.first, self.step = self.time, step, step - 1

    def head(self, real, step, **changes):
        self.time, self.step = self.time + step - self.step, step
        facts = {"step": step, "is_own_step": True, "count": step - self.first + 1, "steps": 1}
        facts |= {"every": self.every, "world_size": self.ranks, "reasons": []}
        return replace(real, **facts | changes, started=self.started, time=self.time)

    def look(self, real, *steps, ranks=None, **changes):
        for step in steps:
            head = self.head(real[0], step, **changes)
            for rank in range(self.ranks) if ranks is None else ranks:
                own = [
                    replace(e, rank=rank) if hasattr(e, "rank") else e for e in (head, *real[1:])
                ]
                text = "".join(event.encode() for event in own)
                (self.folder.inbox / own[0].file_name).write_bytes(gzip.compress(text.encode(), 1))


def month(job, real, layers):
    """Thirty days, with a look, an evaluation and a save every 200 steps. Gauges are random."""
    campaign, draw = Campaign(), random.Random(0)
    names = [f"decoder.layers.{n // 4}.self_attention.linear_{n % 4}" for n in range(layers)]
    samples = [{name: round(draw.random() / 100, 4) for name in names} for _ in range(300)]
    for step in range(1, 30 * 86400, 200):
        campaign.advance(job.head(real[0], step), None)
        campaign.mark(step, {EVALUATION, SAVE})
        gauges = {gauge: draw.choice(samples) for gauge in GAUGES}
        campaign.add_point(Point(step, job.time, gauges))
        campaign.vouch(campaign.ranks)
        campaign.looks += 1
    job.folder.save(campaign, None)
