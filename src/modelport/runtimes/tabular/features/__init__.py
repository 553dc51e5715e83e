"""Read from a fitted model which columns it takes, and their types."""
