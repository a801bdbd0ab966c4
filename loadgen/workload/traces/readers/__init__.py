"""One reader a format. Each only yields the calls that a log records."""
