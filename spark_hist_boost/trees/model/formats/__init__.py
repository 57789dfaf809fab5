"""Other libraries' model files, written and read without those libraries."""
