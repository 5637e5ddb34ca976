"""Secrets stay out of audits, reports and saved logs, and ordinary flags stay readable."""

import shlex
import stat

import pytest
from scripts import CHECK, write
from support import fp4audit

from fp4audit.capture import log_redaction
from fp4audit.capture.redaction import shareable_command, without_paths

REPORTS = ("r.json", "r.html", "r.md", "r.sarif", "r.xml", "r.txt")


@pytest.mark.parametrize(
    "command",
    [
        "--set=wandb.api_key=hunter2",
        """'--logger={"api_key": "hunter2"}'""",
        """--logger '{"auth": {"user": "me", "value": "hunter2"}}'""",
        "'--data=https://data.invalid/set?version=1&token=hunter2'",
        "'--data=https://data.invalid/set?X-Amz-Signature=hunter2&part=1'",
        "--db=postgres://me:a/hunter2@db.invalid/runs",
        "--db=postgres://me:a@hunter2@db.invalid/runs",
        "--password 'open hunter2'",
        "--hubToken hunter2",
        "--header 'Authorization: Bearer hunter2'",
        "bash -c 'export HF_TOKEN=hunter2; wandb login hunter2x && train'",
        "--opts wandb.api_key hunter2",
        "curl -u me:hunter2",
        "hf_hunter2hunter2hunter2hunter2",
        "env HF_TOKEN_WRITE=hunter2 WANDB_API_KEY_PROD=hunter2 REDIS_PASS=hunter2",
        "env MY_TOKEN_FOR_HUB=hunter2 TOKEN_OF_THE_TEAM=hunter2abc",
        "--wandb_api hunter2 --hf_tokens hunter2 --token_hf hunter2 --hub_token_id hunter2",
        "--api-secrets hunter2 --pw hunter2",
        "--hf_tokens first hunter2 'open hunter2' --lr 0.1",
        "--api-key hunter2abc hunter2def",
        "--db=postgres://me:hunter2://a@db.invalid/runs",
    ],
)
def test_secret_in_a_command(command):
    assert "hunter2" not in shareable_command(["train", *shlex.split(command)])


@pytest.mark.parametrize(
    "message",
    [
        "login failed: HF_TOKEN=hunter2 --wandb-key hunter2",
        "Command '['upload', '--token', 'hunter2']' returned 1",
        "401 for {'X-Api-Key': 'hunter2'}",
        "invalid API key hunter2",
        "| wandb_api_key | hunter2 |",
        "│ hub_token     │ hunter2 │",
        "<server><password>hunter2</password></server>",
        "pass: hunter2",
        "Command '['upload', '--hf_tokens', 'first', 'hunter2']' returned 1",
        "İİİ\t1password=hunter2",
        "Namespace(lr=0.1, db_password='my hunter2')",
        r'bad config "{\"secret\": \"hunter2\"}"',
    ],
)
def test_secret_in_a_message(message):
    assert "hunter2" not in without_paths(message)


@pytest.mark.parametrize(
    "text",
    [
        "--tokenizer-type Llama3Tokenizer --max-tokens 5 --num-key-value-heads 8",
        "--experts-per-token 8 --eos-token end --json-key text --use-auth-token --lr 0.1",
        "--data=https://data.invalid:8080/set/a@v2 --rdzv-endpoint host:29500",
        "pad_token_id=5 --train-tokens 1000000 --moe-token-dispatcher-type alltoall",
        "KeyError: the token is missing",
        "RuntimeError in the backward pass: CUDA out of memory",
        "| step | token | loss | key | value |",
        "cat hf_token | wc -c",
        "--max_tokens 512 train.py --special_tokens pad0 mask1234567",
        "cub::DeviceReduceByKey::Sum",
    ],
)
def test_healthy_text_stays_readable(text):
    assert without_paths(text) == text


@pytest.mark.parametrize(
    "rest", ["--lr 0.1 adam", "train.py adam", "&& train", "2>&1", "| tee log", "model.layers=4"]
)
def test_a_list_of_secrets_ends_with_its_values(rest):
    assert without_paths(f"--hf_tokens one two {rest}") == f"--hf_tokens REDACTED REDACTED {rest}"


def test_a_word_after_a_single_secret_stays():
    assert without_paths("--db-pass hunter2 train 5") == "--db-pass REDACTED train 5"


def test_no_file_holds_a_secret_of_the_command_or_the_environment(tmp_path):
    write(tmp_path, "train.sh", 'echo "RuntimeError: $2 and $HF_TOKEN were refused" >&2; exit 1')
    outputs = [word for name in REPORTS for word in ("-o", name)]
    job = ("--", "sh", "train.sh", "--wandb-key", "swordfish")

    result = fp4audit(
        *CHECK, "--save", "run", *outputs, *job, cwd=tmp_path, env={"HF_TOKEN": "opensesame"}
    )

    assert "REDACTED and REDACTED were refused" in result.gaps
    for name in ("run", "run.job.log", *REPORTS):
        assert not any(word in (tmp_path / name).read_bytes() for word in (b"swordfish", b"sesame"))


@pytest.mark.parametrize("options", [(), ("--save", "audits/", "--keep-trace")])
def test_saved_logs_are_redacted_and_their_owners_alone(tmp_path, options):
    (tmp_path / "vault").write_text("sword fish 7")
    line = 'set -x; export HUB_TOKEN="$HF_TOKEN" PW="$(cat vault)"; echo "$PW in /a/b.py"'
    write(tmp_path, "train.sh", line)
    env = {"HF_TOKEN": "opensesame"}

    fp4audit(*CHECK, *options, "--", "sh", "train.sh", cwd=tmp_path, env=env)

    logs = list(tmp_path.rglob("*job.log"))
    assert len(logs) == (2 if options else 1)
    for log in logs:
        assert "REDACTED in /a/b.py" in log.read_text()
        assert stat.S_IMODE(log.stat().st_mode) == 0o600
    saved = b"".join(path.read_bytes() for path in tmp_path.glob("*/**/*") if path.is_file())
    assert b"sesame" not in saved and b"sword" not in saved


def test_log_keeps_its_bytes_and_loses_a_secret_at_a_blocks_edge(tmp_path):
    filler = b"\xff\x00\r\n".ljust(log_redaction.BLOCK - 12, b".")
    log, copy = tmp_path / "log", tmp_path / "copy"
    log.write_bytes(filler + b" password=hunter2 \r\n")

    log_redaction.copy_redacted([log], copy, set())

    assert copy.read_bytes() == filler + b" password=REDACTED \r\n"
