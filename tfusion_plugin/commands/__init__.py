"""The commands. Each module's `add_parsers` declares their arguments and their handlers.

A command imports its dependencies when it runs, so that `--help` is fast and commands on a
feature file never load torchreid.
"""
