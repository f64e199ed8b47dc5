"""The linker: one probabilistic model that clusters tracklets into people."""
