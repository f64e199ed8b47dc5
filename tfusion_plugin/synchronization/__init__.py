"""Clock synchronization for ranking and linking: offsets, their validation, and clock steps."""
