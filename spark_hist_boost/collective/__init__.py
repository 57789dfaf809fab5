"""The roles in a training round, the driver loop and the in-process transport."""
