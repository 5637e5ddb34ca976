"""The names of the probe's files in a run folder and in a watch folder."""

import re

LOADED_MARKER = "loaded"
# Every rank has taken a step, and all of them are here: no other node can need the job's files.
ALONE_MARKER = "alone"
RECORD_SUFFIX = ".jsonl"
CUBLASLT_SUFFIX = ".cublaslt.log"
KINETO_SUFFIX = ".kineto.json"
# In a run folder, while the job runs: what it would have sent to remote storage or to a tracker.
DIVERTED = "diverted"
# In a watch folder: the looks that have yet to be judged, and the head of rank 0's latest.
INBOX, PULSE, PULSE_BYTES = "looks", "pulse.json", 512
LOOK_NAME = re.compile(r"(?P<time_us>\d+)-step(?P<step>\d+)-rank(?P<rank>\d+)of(?P<of>\d+)\.gz")
