"""What the views of a preview say alike."""

from fp4audit.preview.results import WRITTEN_BY, Preview
from fp4audit.wording import count


def headline(preview: Preview) -> str:
    survey, kept = preview.survey, preview.kept
    if not survey.ranked:
        return "No layer could be judged."
    if not kept:
        return f"No layer with an impact fits in {100 * preview.budget:g}% of the GEMM work."
    return (
        f"Keeping {len(kept)} of {count(len(survey.candidates), 'layer')} high removes about "
        f"{survey.impact_share(*kept):.0%} of {survey.recipe.upper()}'s impact, "
        f"for {survey.work_share(*kept):.0%} of the GEMM work."
    )


def preamble(preview: Preview) -> list[str]:
    """The first comments of a file that holds the choice."""
    survey = preview.survey
    return [
        f"{WRITTEN_BY} from one step of `{survey.command}`.",
        headline(preview),
        *(f"INCOMPLETE: {gap.message}" for gap in survey.gaps),
        *(f"WARNING: {warning}" for warning in survey.warnings),
    ]
