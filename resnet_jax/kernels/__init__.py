"""The fast operations, each beside the plain form that defines it.

Activations are `[batch, height, width, channels]` in the compute type. Parameters, their gradients
and all statistics are float32 (float64 when the tests ask for it).
"""
