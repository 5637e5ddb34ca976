"""One reader for each input format; those of profilers give a `Trace`."""
