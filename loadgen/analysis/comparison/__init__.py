"""From the runs of two servers to a verdict."""
