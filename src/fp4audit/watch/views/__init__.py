"""How a campaign is shown."""

from fp4audit.render.formats import REPORT, Writers

_DRAWN = dict.fromkeys(("text", "markdown", "html"), "watch.views.document")
WRITERS: Writers = {**REPORT, **_DRAWN, "json": "watch.views.json_view"}
