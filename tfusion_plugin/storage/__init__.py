"""Atomic writes, versioned array files, and the rules for output paths."""
