"""Tells from the name of an option, variable or key whether its value is a secret."""

import re
from enum import Enum
from functools import lru_cache


class Secrecy(Enum):
    NONE = 0
    POSSIBLE = 1  # if its value looks generated
    LIKELY = 2  # unless its value is a small number
    CERTAIN = 3


# Every name of a secret holds one of these, so a long text need only be searched for them.
STEMS = re.compile("api|auth|cookie|cred|dsn|jwt|key|pass|pat|pw|secret|sig|token|webhook")
# All other patterns see a name as lower-case words, each between two "_".
# A name that ends so holds a fact about the thing, and not the thing.
_DESCRIBES = re.compile(
    r"_(file|path|dir|folder|name|type|dtype|len|length|size|dim|count|limit|budget|timeout|ttl"
    r"|mode|method|policy|provider|backend|stdin|enabled|required)_$"
)
_PASSWORD = re.compile(
    r"(secrets?|passw(or)?ds?|passphrase|credentials?|apikeys?)\d*_"
    r"|_(pw|pwd|creds|jwt|dsn|cookies?|authorization)\d*_|_(db|user|smtp|ftp|admin)_pass_"
    r"|(^_pass|_pat|_sig|_key_id|_webhook(_url)?|auth|cookie|signature)_?(\d+|value|b64|base64)?_$"
)
_SERVICE = (
    "hf|huggingface|hub|wandb|comet|neptune|mlflow|clearml|gh|github|gitlab|slack|aws|s3|gcp|azure"
    "|ngc|openai|anthropic|kaggle|docker|pypi"
)
_PURPOSE = "api|access|auth|oauth|bearer|refresh|session|private|deploy|licen[cs]e|signing|ssh"
_COPY = r"prod|production|dev|staging|test|ci|read|write|rw|ro|admin|old|new|backup"
_ACCESS = re.compile(
    rf"_({_SERVICE}|{_PURPOSE})_?(token|key)s?\d*_|_(token|key)s?_(for_)?({_SERVICE}|{_PURPOSE})_"
    rf"|_({_SERVICE})_(api|pat|auth)(_({_COPY}|\d+))*_$"
)
_TOKEN = re.compile(rf"(token|key)(_?(\d+|value|b64|base64)|_({_COPY}))*_$")
# A language model's tokens, and a dictionary's keys.
_HARMLESS = re.compile(
    r"_(eos|bos|eod|eot|pad|unk|sep|cls|mask|per|stop|start|end|image|next)_token(_ids?)?_$"
    r"|_(json|input|output|text|label|sort|metric|prompt|dispatch|missing|unexpected)_key_$"
)
_MENTION = re.compile(r"_(token|key|api|auth|pat)_")


@lru_cache(4096)
def secrecy_of(name: str) -> Secrecy:
    words = "_" + re.sub(r"(?<=[a-z])(?=[A-Z])|[._-]+", "_", name.strip("-._")).lower() + "_"
    if not STEMS.search(words) or _DESCRIBES.search(words) or _HARMLESS.search(words):
        return Secrecy.NONE
    if _PASSWORD.search(words) or _ACCESS.search(words):
        return Secrecy.CERTAIN
    if _TOKEN.search(words) or name.endswith("_PASS"):
        return Secrecy.LIKELY
    return Secrecy.POSSIBLE if _MENTION.search(words) else Secrecy.NONE
