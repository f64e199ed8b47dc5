"""Training objectives: a network and its losses as one module."""
