"""report.html: one page, with no script and nothing to fetch. `building.py` is the place to start.

Only that module knows of Spark. It brings a `Sample` of the scored test rows to the driver, and the
others work on its arrays.
"""
