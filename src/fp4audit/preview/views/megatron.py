"""The choice as Megatron's --te-precision-config-file."""

import glob
from typing import TextIO

from fp4audit.preview.results import Preview
from fp4audit.preview.views.wording import preamble
from fp4audit.toml_text import toml_comment, toml_string

_FLAGS = {
    "nvfp4": "--fp4-format e2m1",
    "mxfp8": "--fp8-format e4m3 --fp8-recipe mxfp8",
    "fp8": "--fp8-format hybrid --fp8-recipe tensorwise",
}
_STAGES = (
    "Megatron numbers each pipeline stage's blocks from 0: keep the previewed pipeline layout."
)
# A recipe with no format is BF16.
_CONFIGS = """
configs:
  bf16:
    transformer_engine_config_type: TEQuantizationParams
    training_recipe: {}"""


def write(preview: Preview, out: TextIO) -> None:
    """Writes the choice as YAML, whose comments and strings are the same as TOML's."""
    use = f"Launch with: {_FLAGS[preview.survey.recipe]} --te-precision-config-file THIS_FILE"
    names = dict.fromkeys(row.path_in_stage for row in preview.kept)
    lines = [*map(toml_comment, [*preamble(preview), use, _STAGES]), _CONFIGS]
    lines.append("matchers:" if names else "matchers: {}")
    for number, name in enumerate(names):
        pattern = toml_string(glob.escape(name))
        lines.append(
            f"  keep{number}: {{config: bf16, type: glob, enabled: true, pattern: {pattern}}}"
        )
    out.write("\n".join(lines) + "\n")
