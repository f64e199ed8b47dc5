"""Network heads, adapters and weight file formats. No module here imports torchreid."""
