"""Starts and ends a job under a profiler, and leaves a run folder."""

DEFAULT_TIMEOUT_S = 1800
