"""Reading files as people save them, and writing CSV."""
