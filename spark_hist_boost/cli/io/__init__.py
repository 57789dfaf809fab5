"""File readers and the CSV writer. `reading.read_table` reads every format."""
