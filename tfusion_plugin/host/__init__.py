"""Everything that touches torchreid or a config. No other package imports either."""
