"""Runs: their settings, their folders, jobs and studies."""
