"""Benchmarks: each runs its cases and returns a record."""
