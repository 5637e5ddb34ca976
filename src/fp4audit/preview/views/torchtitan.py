"""The choice as the two filters of torchtitan's converters, in lines of both TOML and Python."""

import functools
import re
from collections import Counter
from typing import TextIO

from fp4audit.preview.results import Preview
from fp4audit.preview.views.wording import preamble
from fp4audit.toml_text import toml_comment, toml_list
from fp4audit.wording import fold, some

_LEAVE_OUT = "The layers to leave out: for float8, and for [quantize.linear.mx] in 0.2."
_CONVERT = "The layers to convert: for the NVFP4 and MXFP8 converters of a Python config."


def write(preview: Preview, out: TextIO) -> None:
    linear = [row for row in preview.survey.rows if not row.is_grouped]
    high = [row.module for row in linear if row in preview.high]
    low = [row.module for row in linear if row not in preview.high]
    comments = preamble(preview)
    if experts := fold(row.module for row in preview.kept if row.is_grouped):
        comments.append(f"WARNING: These filters do not reach grouped experts: {some(experts)}.")
    lines = list(map(toml_comment, comments))
    lines += ["", toml_comment(_LEAVE_OUT), *_setting("filter_fqns", high, low)]
    lines += ["", toml_comment(_CONVERT)]
    # An empty list would convert all.
    lines += _setting("fqns", low, high) if low else [toml_comment("None: use no converter.")]
    out.write("\n".join(lines) + "\n")


def _setting(key: str, modules: list[str], others: list[str]) -> list[str]:
    """Writes a filter. Entries match any part of a name, so a block's ends in a dot."""
    listing = "\n".join(others)
    is_safe = functools.cache(lambda entry: entry not in listing)
    uses = Counter(stem for module in modules for stem in _stems(module))
    entries = dict.fromkeys(
        next((stem for stem in _stems(module) if uses[stem] > 1 and is_safe(stem)), module)
        for module in modules
    )
    lines = [f"{key} = {toml_list(entries)}"]
    unsafe = [entry for entry in entries if not is_safe(entry)]
    if caught := fold(name for name in others if any(entry in name for entry in unsafe)):
        lines.insert(0, toml_comment(f"WARNING: No entry can avoid matching {some(caught)} too."))
    return lines


def _stems(module: str) -> list[str]:
    return [module[: dot.end()] for dot in re.finditer(r"\.", module)]
