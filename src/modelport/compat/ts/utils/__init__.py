"""What handlers import from `ts.utils`."""
