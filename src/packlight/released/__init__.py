"""Keeps programs that were written for release 0.1 working. New code needs nothing from here."""
