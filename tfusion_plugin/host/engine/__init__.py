"""The training, adaptation and test engines, with their checkpoints, optimizers and logs."""
