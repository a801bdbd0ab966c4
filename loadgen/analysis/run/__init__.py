"""From one run's records to its summary."""
