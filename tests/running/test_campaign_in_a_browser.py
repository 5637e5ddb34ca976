"""The charts of a constructed campaign, laid out by a real browser."""

import html
import json
import re
import subprocess

import pytest
from charted import HARMED, campaign, page_of
from test_pages_in_a_browser import _FLAGS, _INSPECTOR, CHROMIUM

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium")
MARKUP = '"><script>alert(1)</script>'


@pytest.mark.parametrize(("width", "scheme"), [(1100, 1), (380, 0)])
def test_layers_against_steps(tmp_path, width, scheme):
    points, *rest = campaign()
    points[-1].gauges["error"][MARKUP] = 1.0
    (tmp_path / "report.html").write_text(page_of(points, *rest))
    (inspector := tmp_path / "inspector.html").write_text(_INSPECTOR.replace("WIDTH", str(width)))
    own = f"--user-data-dir={tmp_path / 'p'}", f"--blink-settings=preferredColorScheme={scheme}"

    browser = [CHROMIUM, *_FLAGS, *own, "--dump-dom", inspector.as_uri()]
    dom = subprocess.run(browser, capture_output=True, text=True, timeout=120).stdout

    page = json.loads(html.unescape(re.search(r"<pre>(.*)</pre>", dom, re.DOTALL)[1]))
    shapes = {title: (colour, end) for title, colour, end in page["shapes"]}
    assert page["overflow"] <= 0
    assert page["active"] == 0
    assert {"Weight gradients zeroed, by layer", "Kurtosis of inputs"} <= {*page["sections"]}
    assert {MARKUP, HARMED, "3 evaluations", "8 saves", "1 restart"} <= {*page["timeline"]}
    in_order = [
        shapes["restart before step 30,000"],
        shapes["wrong-result from step 30,000"],
        shapes["unwatched between steps 70,000 and 80,000"],
        shapes[f"{HARMED}: up to 10.0%, in step 97,500"],
    ]
    colours, ends = zip(*in_order, strict=True)
    assert len(set(colours)) == 4
    assert list(ends) == sorted(ends)
    assert ends[-1] == pytest.approx(1, abs=0.01)
