"""What limits a running server, from its metrics alone, and what each cure would gain."""
