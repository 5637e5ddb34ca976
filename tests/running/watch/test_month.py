"""A constructed month. `benchmarks/month.py` times its report."""

from itertools import pairwise

from constructed_looks import Job, month, stored_looks
from watching import looked_at, report


def test_a_month_on_512_ranks_stays_small(tmp_path):
    healthy, _ = stored_looks(tmp_path / "stored")
    month(job := Job(tmp_path / "watch", every=200, ranks=512), healthy, layers=320)
    job.look(healthy, job.step + 200)

    result = report(tmp_path)

    assert (result.code, result.json["campaign"]["looks"]) == (0, 12_961)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 20e6
    steps = looked_at(result)
    assert (len(steps), steps[0], steps[-1]) == (256, 1, 30 * 86400 + 1)
    assert max(b - a for a, b in pairwise(steps)) < 3 * steps[-1] / 256
