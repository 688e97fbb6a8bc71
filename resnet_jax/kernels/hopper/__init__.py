"""Our kernels for Hopper cards, and the operations of a ResNet that are built from them.

`fusions` says what a fused kernel computes, `kernel` and `main_loop` are that kernel in Mosaic GPU,
`tiles` and `table` say how it is tiled, and `dispatch` picks between it and XLA. `cuda` has
the kernels in CUDA C. `norm`, `convolutions` and `block_boundary`, with its `folding`, are the
differentiable operations.
"""
