"""Our kernels for Hopper cards, and the operations of a ResNet that are built from them.

`fusions` says what a pass over the rows computes, `kernel` and `walker` are that pass in Mosaic
GPU, `tiles` and `table` say how it is cut up, and `dispatch` picks between it and XLA. `norm`,
`junction` and `strip` are the differentiable operations.
"""
