"""Times GEMMs by themselves, for the references of `check` and for `bench`."""
