"""Jobs that train with torch as they save, rotate and lock."""

import pytest
from guarded import SAVE, old, state
from scripts import CHECK, PYTHON, gaps_beside_the_gpu, notes, training
from support import fp4audit, needs_nsys, needs_torch

pytestmark = [needs_torch, pytest.mark.usefixtures("work")]
BEFORE = """
import glob, numpy, torch.package
model = torch.nn.Sequential(*map(torch.nn.Linear, (32, 256, 256), (256, 256, 32)))
tokens = numpy.memmap('data/train.bin', dtype=numpy.uint16)
metrics = open('out/metrics.csv', 'w', buffering=1)
atexit.register(torch.save, model.state_dict(), 'out/last.pt')
def save(step):
    print(step, tokens[step], file=metrics)
    torch.save(model.state_dict(), 'out/draft')
    subprocess.run(['mv', 'out/draft', f'out/step_{2000 + step}.pt'], check=True)
    for stale in sorted(glob.glob('out/step_*.pt'))[:-2]: os.remove(stale)
    assert torch.equal(torch.load(f'out/step_{2000 + step}.pt')['0.bias'], model[0].bias)
    numpy.save('weights.npy', model[0].weight.detach().numpy())
    torch.package.PackageExporter('out/packaged.pt').close()
"""
LAUNCH = f"mkdir run.lock || exit; trap 'rmdir run.lock' EXIT; {PYTHON} train.py"


@pytest.mark.parametrize(
    "command",
    [
        (*CHECK, *SAVE),
        pytest.param((*CHECK, *SAVE, "--profiler", "nsys"), marks=needs_nsys),
        (*CHECK, *SAVE, "--rehearse", "0,1/8"),
        ("preview", "--format", "json"),
    ],
    ids=["check", "nsys", "rehearsal", "preview"],
)
def test_the_real_checkpoints_stay_and_none_is_added(work, command):
    group = "if 'RANK' in os.environ: torch.distributed.init_process_group('gloo')"
    training(work, BEFORE + group, each_step="step % 5 or save(step)")
    old("out/last.pt", "out/step_1000.pt", "out/step_2000.pt", "out/metrics.csv", "out/packaged.pt")
    old("data/train.bin", content=bytes(20 << 20))
    before = state()

    result = fp4audit(*command, "--", "bash", "-c", LAUNCH)

    assert state() == before
    assert gaps_beside_the_gpu(result) == []
    assert "tried to replace out/last.pt, out/metrics.csv" in notes(result)


def test_a_turn_finds_rank_0s_index_but_not_its_lock_or_checkpoint(work):
    before = """
torch.distributed.init_process_group('gloo')
print('FINDS', sorted(os.listdir()))
os.mkdir('run.lock')
if os.environ['RANK'] == '0':
    Path('index.npy').write_text('1')
"""
    training(work, before, each_step="torch.save(model.state_dict(), 'last.pt')")

    result = fp4audit(*CHECK, *SAVE, "--rehearse", "0,1/2", "train.py")

    assert "FINDS ['index.npy', 'train.py']" in result.stderr
    assert gaps_beside_the_gpu(result) == []
    assert list(state()) == ["train.py"]


def test_a_job_without_other_nodes_has_no_file_on_the_disk_as_it_trains(work):
    disk = "os.readlink(f'/proc/self/fd/{file.fileno()}').endswith(' (deleted)')"
    look = f"print('NAMELESS', step, [{disk} for file in (log, open('last.pt', 'w'))])"
    training(work, "log = open('log', 'w')", each_step=look)

    result = fp4audit(*CHECK, *SAVE, "train.py")

    assert "NAMELESS 2 [True, True]" in result.stderr
