"""Callbacks: the task sequence, what PackNet does at its boundaries and steps, and a run's files."""
