"""Fast inference: choosing the dtype and the runtime, and a pass over a dataset."""
