"""One module for each format of `compare`."""
