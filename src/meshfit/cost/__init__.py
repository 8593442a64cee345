"""The time of one matmul, attention call, memory pass or collective."""
