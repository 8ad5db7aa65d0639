"""What runs found: their records, files and tables."""
