"""Arithmetic that is tuned for each kind of hardware."""
