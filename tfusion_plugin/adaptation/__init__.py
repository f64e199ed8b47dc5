"""Pseudo-labels for training on a site without labels."""
