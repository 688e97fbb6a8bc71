"""Benchmarks that are no networks: CT reconstruction, and the search for microRNA sites."""
