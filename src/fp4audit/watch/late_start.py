"""A job may turn low precision on late. While it runs, nothing shows that it never will."""

from dataclasses import replace

from fp4audit.audit.model import Audit, Gap
from fp4audit.policy.intent import default_request
from fp4audit.policy.settings import Settings
from fp4audit.verdict.evidence import NO_REQUEST


def put_off_unused_recipe(audit: Audit, settings: Settings) -> Gap | None:
    """Withdraws a recipe that is only built, unless another precision runs in its place.

    The gap that it gives says more than NO_REQUEST.
    """
    others = [each for each in audit.requests if each.origin != "unused-recipe"]
    if default_request(replace(audit, requests=others), settings).precision:
        return None
    precision, recipe, _ = default_request(audit, settings)
    audit.requests = others
    if not precision:
        return None
    return replace(
        NO_REQUEST,
        message=f"{recipe} has been built, but no step has used it.",
        fix="If it should be on by now, run the forward pass in `te.autocast(recipe=...)`. "
        f"With --expect {precision}, such steps are an error.",
    )
