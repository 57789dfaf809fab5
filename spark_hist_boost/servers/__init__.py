"""A parameter server on the driver loop: tables of rows, fetched and pushed by key."""
