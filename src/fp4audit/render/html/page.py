"""Fills a template. Every value is escaped, and a misspelt name is an error."""

from collections.abc import Sequence
from typing import NamedTuple, TextIO

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from fp4audit import __version__, wording
from fp4audit.render import facts, summary
from fp4audit.render.escaping import printable, write_markup


class Tile(NamedTuple):
    """A headline figure."""

    label: str
    value: str
    detail: str = ""


class Table(NamedTuple):
    """The first column names a row, and a row of one cell is a subheading."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


def write_page(package: str, template: str, values: dict[str, object], out: TextIO) -> None:
    """The template lies in `package`, and builds on those in this one."""
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package, ""), PackageLoader(__package__)]),
        autoescape=True,
        finalize=_as_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "count": wording.count,
        "duration": wording.duration,
        "short_kernel": wording.short_kernel,
        "gib": facts.gib,
        "headline": summary.headline,
        "details": summary.details,
        "constructed_notice": summary.constructed_notice,
        "prose": _prose,
        "percent": lambda share: f"{100 * share:.2f}%",
    }
    write_markup(environment.get_template(template).render(values, version=__version__), out)


def _prose(text: str) -> Markup:
    parts = enumerate(summary.QUOTED_CODE.split(printable(text)))
    code = Markup("<code>{}</code>")
    return Markup().join(code.format(part) if at % 2 else part for at, part in parts)


def _as_text(value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value)
    return "" if value is None else value
