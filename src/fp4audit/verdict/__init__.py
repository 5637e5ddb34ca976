"""Findings, gaps, and running the rules."""
