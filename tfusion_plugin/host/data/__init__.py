"""Adapters for torchreid's datasets, data managers, loaders and transforms."""
