"""Speed measurements, each set against the limits of the machine that runs it."""
