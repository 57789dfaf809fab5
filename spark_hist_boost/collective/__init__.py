"""Distributed training without Spark: its roles, the driver loop, and how workers communicate."""
