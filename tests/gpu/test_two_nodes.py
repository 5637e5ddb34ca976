import json
import subprocess
import sys

from support import EXAMPLES, FP4AUDIT, free_port


def test_each_node_is_inconclusive_or_fails_and_together_they_mismatch(tmp_path):
    port = free_port()
    torchrun = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {port}"
    check = [*FP4AUDIT, "check", "--save", tmp_path, "--", sys.executable, *torchrun.split()]
    nodes = [
        subprocess.Popen([*check, "--node-rank", str(node), "two_ranks.py"], cwd=EXAMPLES)
        for node in range(2)
    ]
    assert [node.wait(timeout=300) for node in nodes] == [3, 1]

    merged = subprocess.run(
        [*FP4AUDIT, "report", "--format", "json", tmp_path], capture_output=True
    )

    report = json.loads(merged.stdout)
    ranks = {finding["rule"]: finding["ranks"] for finding in report["findings"]}
    assert merged.returncode == 1
    assert not report["gaps"]
    assert (ranks["precision-fallback"], ranks["rank-mismatch"]) == ([1], [0, 1])
