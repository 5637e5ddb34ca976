"""Constructed: the names by which the probe quiets Bridge's ending."""

import logging
import sys


def _maybe_destroy_process_group():
    print("ABORTED", file=sys.stderr)


def run(train):
    try:
        train()
    except BaseException:
        logging.getLogger(__name__).exception("FAILED")
        _maybe_destroy_process_group()
        raise
