"""Scores, their intervals, and how they read."""
