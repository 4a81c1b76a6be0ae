"""`magiflow check` describes the machine, repeats stored results, and times a layer."""
