"""Decoding videos, reading and writing tracks files, and sampling frames from each track."""
