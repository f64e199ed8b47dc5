"""`python -m tfusion_plugin`, the same program as `tfusion`."""

from tfusion_plugin.cli import main

if __name__ == "__main__":
    main()
