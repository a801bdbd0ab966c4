"""Recording one server's answers."""
