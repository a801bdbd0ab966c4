"""What is watched during a run: the server's metrics, the cards' energy and the client's lag."""
