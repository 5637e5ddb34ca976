"""What a look was asked for. Unlike a run of `check`, it has a past and a future."""

from dataclasses import replace

from fp4audit.audit.model import Audit, Gap, Request
from fp4audit.policy.intent import default_request
from fp4audit.policy.settings import Settings
from fp4audit.precision import falls_short
from fp4audit.verdict.evidence import NO_REQUEST


def put_off_unused_recipe(audit: Audit, settings: Settings) -> Gap | None:
    """Withdraws a recipe that is only built, unless another precision runs in its place.

    A job may turn low precision on late. The gap that this gives says more than NO_REQUEST.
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


def keep_earlier_request(audit: Audit, settings: Settings, earlier: Request | None) -> None:
    """A recipe that is lost in mid-run, or at a resume, was still asked for.

    It must not hide a stricter one that has been built since, nor a framework's setting.
    """
    own = default_request(audit, settings).precision or ""
    is_set = any(each.origin == "framework" for each in audit.requests)
    if earlier and not is_set and not _is_stricter(own, earlier.precision):
        audit.requests.append(replace(earlier, origin="earlier"))


def _is_stricter(request: str, other: str) -> bool:
    return falls_short(other, request) and not falls_short(request, other)
