import compileall
import os
import signal
from pathlib import Path

import pytest

pytest.register_assert_rewrite("cases", "support")
# As an installation does. Under PYTHONDONTWRITEBYTECODE, each command would compile it anew.
compileall.compile_dir(Path(__file__).parents[1] / "src", quiet=2)
# On a real runner, the commands under test would write to its step summary.
os.environ.pop("GITHUB_ACTIONS", None)
# Jobs run side by side, and their threads would spin while they wait for a core.
os.environ["OMP_NUM_THREADS"] = "1"
# Under nohup, they would inherit its deafness to this signal.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
