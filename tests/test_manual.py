"""The manual agrees with the code. UPDATE=1 writes the rules' pages anew."""

import os
import re
from itertools import pairwise

from markdown_it import MarkdownIt
from support import EXAMPLES, ROOT, fp4audit

from fp4audit.cli.rules import manual_pages
from fp4audit.data import load_rules
from fp4audit.policy.files import presets
from fp4audit.policy.settings import Settings
from fp4audit.render.manual import settings_table, summary

PAGES = ROOT / "docs" / "rules"
POLICY = (ROOT / "docs" / "policy.md").read_text()
GENERATED = "<!-- Generated from the rules' docstrings by UPDATE=1 pytest tests/test_manual.py -->"


def markdown_pages(pages):
    """The contents of docs/rules/ by file name, from each rule's description."""
    defaults = Settings()
    rows = (
        f"| [`{rule}`]({rule}.md) | {defaults.of(rule)['severity']} | {summary(page)} |\n"
        for rule, page in pages.items()
    )
    index = (
        f"{GENERATED}\n\n# Rules\n\n`fp4audit rules RULE` prints a page. "
        "[Policy](../policy.md) tells how to change a severity or a threshold, and how to waive.\n"
        f"\n| Rule | Default | Fires when |\n|---|---|---|\n{''.join(rows)}"
    )
    return {"README.md": index} | {
        f"{rule}.md": f"{GENERATED}\n\n# {rule}\n\n{page}\n\n"
        f"## Defaults\n\n```toml\n{settings_table(rule, defaults)}\n```\n"
        for rule, page in pages.items()
    }


def test_the_rules_pages_are_current():
    pages = markdown_pages(manual_pages(Settings()))
    if os.environ.get("UPDATE"):
        for path in PAGES.iterdir():
            path.unlink()
        for name, page in pages.items():
            (PAGES / name).write_text(page)

    on_disk = {path.name: path.read_text() for path in PAGES.iterdir()}

    assert on_disk == pages, "run: UPDATE=1 pytest tests/test_manual.py"


def test_every_rule_has_a_page_and_defaults():
    pages = manual_pages(Settings())

    assert all("\n\n" in page for page in pages.values())
    assert set(pages) == set(load_rules("checks"))


def test_the_example_settings_load(tmp_path):
    (tmp_path / "fp4audit.toml").write_text(re.search(r"```toml\n(.*?)```", POLICY, re.DOTALL)[1])

    assert "max_ratio = 1.5\n" in fp4audit("rules", "dgrad-slowdown", cwd=tmp_path).stdout


def test_the_plugin_shown_is_the_example():
    assert (EXAMPLES / "plugin" / "banned_scaling.py").read_text() in POLICY


def test_every_preset_is_explained_and_offered():
    offered = re.sub(r"\s", "", fp4audit("rules", "--help").stdout)

    assert [
        name for name in presets() if f"| `{name}` |" in POLICY and name in offered
    ] == presets()


def anchors_of(page):
    """The anchors that GitHub gives to the page's headings."""
    tokens = MarkdownIt().parse(page.read_text())
    titles = (text.content for start, text in pairwise(tokens) if start.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links_in(page):
    blocks = MarkdownIt().enable("table").parse(page.read_text())
    inline = (token for block in blocks for token in block.children or ())
    return filter(None, (token.attrGet("href") or token.attrGet("src") for token in inline))


def test_every_relative_link_leads_somewhere():
    links = [
        (page, link)
        for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *EXAMPLES.rglob("*.md"))
        for link in links_in(page)
        if "://" not in link
    ]

    def is_broken(page, link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return not target.exists() or (anchor and anchor not in anchors_of(target))

    assert len(links) > 100
    assert [f"{page.name}: {link}" for page, link in links if is_broken(page, link)] == []
