"""The implementations of the commands that run a network."""
