#!/usr/bin/env python3
"""Train or test as torchreid's `scripts/main.py` does. The same program as `tfusion train`."""

import sys

from tfusion_plugin import cli

if __name__ == "__main__":
    cli.main(["train", *sys.argv[1:]])
