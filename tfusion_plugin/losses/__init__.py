"""Losses as plain torch modules and functions, usable in any training loop."""
