"""What a task adds to a backbone."""
