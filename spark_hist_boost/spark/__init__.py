"""Spark as a carrier: persisted blocks, and the transports that run rounds on executors."""
