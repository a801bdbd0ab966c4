"""Talking to a server: timed streams, its dialect, and what it says about itself."""
