"""A model's methods for scoring where there is no Python: in the JVM, and in an ONNX runtime."""


class Deployable:
    """A fitted model that can be written as Spark SQL or as an ONNX graph."""
