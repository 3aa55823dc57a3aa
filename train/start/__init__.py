"""What a run begins with: its model and its data."""
