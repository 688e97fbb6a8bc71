"""Timing, and the peers that we are timed against."""
