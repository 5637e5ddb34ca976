import os
import signal

import pytest

pytest.register_assert_rewrite("cases", "support")
# On a real runner, the commands under test would write to its step summary.
os.environ.pop("GITHUB_ACTIONS", None)
# Under nohup, they would inherit its deafness to this signal.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
