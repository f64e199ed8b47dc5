"""Ranking in linear memory: blocked scores, top-k, re-ranking and metrics."""
