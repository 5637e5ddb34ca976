"""One module for each format of `bench`."""
