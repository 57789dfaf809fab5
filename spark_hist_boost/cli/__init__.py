"""What the scripts in jobs/ run."""
