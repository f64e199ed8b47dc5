"""Building networks by name, and finding and loading their weights."""
