"""Persistent identities: tracklets in an SQLite file, linked incrementally."""
