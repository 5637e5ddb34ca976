"""Draws a document as one HTML page. Every value is escaped, and a misspelt name is an error."""

from functools import cache
from typing import TextIO

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from fp4audit import __version__
from fp4audit.render.document import MISSING, Document
from fp4audit.render.escaping import QUOTED_CODE, printable, write_markup
from fp4audit.wording import count


def draw(document: Document, out: TextIO) -> None:
    write_markup(_template().render(document=document, version=__version__, MISSING=MISSING), out)


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        finalize=_as_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"count": count, "prose": _prose, "percent": "{:.2%}".format}
    return environment.get_template("page.html")


def _prose(text: str) -> Markup:
    parts = enumerate(QUOTED_CODE.split(printable(text)))
    code = Markup("<code>{}</code>")
    return Markup().join(code.format(part) if at % 2 else part for at, part in parts)


def _as_text(value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value)
    return "" if value is None else value
