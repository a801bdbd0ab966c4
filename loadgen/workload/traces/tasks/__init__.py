"""From calls to tasks: the same joining for every log, and for traffic as it passes."""
