"""The data-parallel learner on a GPU, with the same trees as on a CPU.

A worker's bins, scores, gradients and row order stay on its GPU. Only splits go up and histograms
come down, so the boosting loop and the split search are the CPU's own.

    strategy     decides whether a fit can use GPUs; the only module that needs no `cuda` extra
    shard        the steps that `trees/train/shard.py` asks of a device
    binning, gradients, partition, histograms    the kernels of those steps
    translation  compiles the CPU's functions for the GPU, bit for bit
    device       choosing the GPU, its memory, and launching kernels
"""
