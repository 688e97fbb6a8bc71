"""The kernels whose operands overlap in shared memory or need gathers, and so are in CUDA C.

Each module has its kernels' launches, and beside each a reference with the same signature.
"""
