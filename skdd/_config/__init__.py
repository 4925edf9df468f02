"""What defines a run: its settings, their resolved values, and its keys."""
