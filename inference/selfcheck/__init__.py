"""What `magiflow check` does: describe the machine, repeat stored results, and time a layer."""
