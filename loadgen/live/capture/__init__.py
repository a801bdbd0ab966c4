"""`loadgen capture`: a proxy that passes bytes on, and a second process that records what passed."""
