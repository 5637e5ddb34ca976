"""A campaign as JSON: the report of its latest look, with the findings and course of all."""

import io
import json
from dataclasses import asdict
from typing import TextIO

from fp4audit.render import json_report
from fp4audit.render.escaping import to_json
from fp4audit.watch.report import CampaignReport
from fp4audit.watch.series import Episode
from fp4audit.watch.views.words import dated


def write(report: CampaignReport, out: TextIO) -> None:
    campaign, latest = report.campaign, io.StringIO()
    json_report.write(report, latest)
    document = json.loads(latest.getvalue())
    episodes = [episode for _, episode in report.episodes]
    for at, finding in enumerate(document["findings"]):
        finding |= _course(episodes[at] if at < len(episodes) else None)
    for row in document["gemms"]:
        row["until_step"] = None
    for gemm, step in campaign.earlier_gemms:
        document["gemms"].append(
            json_report.gemm_as_json(gemm, report.intent) | {"until_step": step}
        )
    world_size = campaign.head.world_size if campaign.head else 0
    document["unrecorded_ranks"] = world_size - len(campaign.looked.keys() & campaign.ranks)
    document["campaign"] = {
        "first_step": campaign.first and campaign.first.step,
        "last_step": campaign.now.step or None,
        "last_time": campaign.now.time or None,
        "has_ended": campaign.has_ended,
        "looks": campaign.looks,
        "waiting_looks": report.waiting,
        "late_looks": report.late,
        "unwatched": [asdict(each) for each in report.stretches],
        "marks": [asdict(each) for each in campaign.marks],
        "gauges": [
            {"step": point.step} | {name: max(x.values()) for name, x in point.gauges.items() if x}
            for point in campaign.points
        ],
    }
    out.write(to_json(document, indent=2) + "\n")


def episode_as_json(episode: Episode) -> dict[str, object]:
    return json_report.finding_as_json(dated(episode)) | _course(episode)


def _course(episode: Episode | None) -> dict[str, int | None]:
    keys = ("absent_step", "last_step", "cleared_step")
    return {key: getattr(episode, key, None) for key in keys}
