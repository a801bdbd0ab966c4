"""Why the prefix cache misses: what the client changed, and what the server did not keep."""
