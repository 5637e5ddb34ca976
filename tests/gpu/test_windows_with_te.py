"""Windows leave Transformer Engine as it was."""

import json
import subprocess
import sys

from support import JOBS


def test_a_thousand_windows_leave_te_as_it_was_and_memory_flat(tmp_path):
    command = [sys.executable, JOBS / "many_windows.py", tmp_path, "1000", "te"]

    results = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    (record,) = tmp_path.glob("*.jsonl")
    lines = [json.loads(line) for line in record.read_text().splitlines()]
    assert [line for line in lines if line["event"] in ("Problem", "Note")] == []
    assert sum(line["event"] == "Numbers" and not line["unjudged"] for line in lines) == 500 * 5
    assert results["changed"] == []
    python, resident, gpu = (a - b for a, b in zip(results["end"], results["halfway"], strict=True))
    assert (python < 300_000, resident < 2_000_000, gpu) == (True, True, 0), (python, resident)
