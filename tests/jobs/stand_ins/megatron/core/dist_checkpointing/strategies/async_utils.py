"""Constructed: the fields that a request must be given."""

from collections import namedtuple

AsyncRequest = namedtuple("AsyncRequest", "async_fn async_fn_args finalize_fns")
