"""Runs a job under a profiler and turns what it leaves behind into an audit."""

DEFAULT_TIMEOUT_S = 1800
