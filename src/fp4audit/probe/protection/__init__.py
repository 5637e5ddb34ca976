"""Keeps the job from changing what no supervisor of local files can reach or cheaply undo."""
