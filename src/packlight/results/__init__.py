"""What a run found, as plain data: its record, its files, and which runs are alike."""
