"""The forms of the fast operations that XLA compiles well for a CPU."""
