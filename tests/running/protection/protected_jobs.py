"""Checks a short script that saves or reports, beside a server that notes what reaches it."""

import importlib.util
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from textwrap import dedent

import pytest
from scripts import CHECK, PYTHON, write
from support import JOBS, fp4audit

QUIET = {
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_XET": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "WANDB_ERROR_REPORTING": "false",
}


def needs(*names):
    absent = [name for name in names if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(absent), reason=f"needs {' and '.join(absent)}")


@contextmanager
def serving():
    """`.requests` are what it was asked, and `.answers` its JSON for each path."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            path = self.path.partition("?")[0]
            server.requests.append(f"{self.command} {path}")
            body = json.dumps(server.answers.get(path, {})).encode()
            self.send_response(200 if path in server.answers else 404)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.answers = [], {}
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.env = dict.fromkeys(
            ("SERVER", "HF_ENDPOINT", "WANDB_BASE_URL", "MLFLOW_TRACKING_URI"), server.url
        )
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def run(folder, script, *options, env=None, stand_ins=False, wrapper="", launcher=PYTHON):
    """`.skipped` are the savers that the probe recorded, and `.said(word)` the job's lines."""
    write(folder, "job/train.py", dedent(script))
    write(folder, "job/launch.sh", f"{wrapper}\n{launcher} train.py\n")
    (folder / "home").mkdir(exist_ok=True)
    env = QUIET | {"HOME": str(folder / "home"), "HF_HOME": str(folder / "home/hf")} | (env or {})
    if stand_ins:
        paths = (str(JOBS / "stand_ins"), os.environ.get("PYTHONPATH"))
        env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    options += ("--keep-trace", "--save", folder / "run.fp4audit")
    result = fp4audit(*CHECK, *options, "--", "bash", "launch.sh", cwd=folder / "job", env=env)
    lines = (
        line for file in folder.glob("run*/**/*.jsonl") for line in file.read_text().splitlines()
    )
    result.skipped = {each["saver"] for each in map(json.loads, lines) if "saver" in each}
    result.said = lambda word: re.findall(rf"^{word} (.*)$", result.stderr, re.MULTILINE)
    return result
