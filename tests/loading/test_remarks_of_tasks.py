"""What the audits of many tasks say, once they are joined. All are constructed from recordings."""

from dataclasses import replace

from jobs.replayed_check import as_rank
from support import fp4audit, recording

from fp4audit.attribution.side_effects import attempted
from fp4audit.attribution.unrecognised import weigh_again
from fp4audit.audit import store
from fp4audit.audit.model import EARLY_END, LOST_PEER, Audit, Gap, Note
from fp4audit.guard.orders import REPLACED


def joined(folder, audits):
    for number, audit in enumerate(audits):
        store.save(audit, folder / f"{number}.fp4audit")
    return fp4audit("report", "--format", "json", folder).json


def tasks(count, name="clean_current"):
    return [as_rank(recording(name), rank, count) for rank in range(count)]


def test_a_folder_is_named_once_however_its_files_are_nested():
    names = [".hydra/config.yaml", ".hydra/hydra.yaml", ".hydra/overrides.yaml", "train.log"]

    (note,) = attempted({f"outputs/day/{name}": REPLACED for name in names})

    assert "replace outputs/day/ (4 files). " in note.message


def test_unknown_kernels_are_named_once_with_the_worst_rank(tmp_path):
    audits = tasks(4, "custom_kernel")
    for rank, audit in enumerate(audits):
        for kernel in audit.kernels:
            kernel.total_us *= 1 + (rank == 2 and "unrecognised" in kernel.tags) + rank / 10
        weigh_again(audit)

    report = joined(tmp_path, audits)

    remarks = [*report["notes"], *(gap["message"] for gap in report["gaps"])]
    (remark,) = (each for each in remarks if "unknown purpose" in each)
    assert "on rank 2" in remark


def test_remarks_that_differ_in_numbers_are_counted_and_others_stay(tmp_path):
    audits = tasks(4)
    for rank, audit in enumerate(audits):
        audit.gaps = [Gap(f"The profiler recorded nothing of rank {rank}.")]
        audit.notes = [Note("All say this."), *[Note("Only one says this.")][: rank == 3]]

    report = joined(tmp_path, audits)

    expected = "The profiler recorded nothing of rank 0. Likewise in 3 other audits."
    assert [gap["message"] for gap in report["gaps"]] == [expected]
    assert report["notes"][:2] == ["All say this.", "Only one says this."]


def test_the_earliest_failure_of_its_own_is_the_cause(tmp_path):
    audits = tasks(3)
    ends = [("lost", LOST_PEER, 1.0), ("later", EARLY_END, 3.0), ("first", EARLY_END, 2.0)]
    for audit, (message, topic, time) in zip(audits, ends, strict=True):
        audit.gaps = [Gap(message, None, topic, time)]
        audit.format = None

    assert [gap["message"] for gap in joined(tmp_path, audits)["gaps"]] == ["first"]


def test_a_task_that_died_before_its_first_gemm_hides_no_fact_of_the_others(tmp_path):
    _, second = tasks(2)
    run = replace(second.run, gpu=None, compute_capability=None, world_size=None, versions={})

    report = joined(tmp_path, [Audit(run, gaps=[Gap("It died.", topic=EARLY_END)]), second])

    assert (report["verdict"], report["run"]["gpu"]) == ("inconclusive", second.run.gpu)


def test_what_the_tasks_tried_to_change_is_told_once(tmp_path):
    audits = tasks(3)
    for rank, audit in enumerate(audits):
        audit.notes = list(attempted({f"shard{rank}.pt": REPLACED, "last.pt": REPLACED}))
        audit.format = None

    (note,) = (each for each in joined(tmp_path, audits)["notes"] if ".pt" in each)

    assert (note.count("last.pt"), "shard1.pt" in note) == (1, True)
