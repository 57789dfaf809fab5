"""A whole model, from raw columns to outputs, written for engines that run no Python.

`formula` restates scoring as a graph of `terms`, with the help of `categories` and `calendar`.
`sql` and `onnx` then translate each kind of term, and know nothing else of a model.
"""
