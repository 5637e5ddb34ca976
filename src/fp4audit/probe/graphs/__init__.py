"""Looks inside the job's CUDA graphs, without capturing them again."""
