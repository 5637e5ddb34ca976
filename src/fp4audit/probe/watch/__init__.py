"""The part of `fp4audit watch` that runs in the job: when to look, and where a look goes."""
