"""Kernel signatures, and what they say of a name."""
