"""Config keys: their defaults, valid ranges and parsing. No module here imports torch."""
