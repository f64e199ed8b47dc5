"""Output for people to read: text tables, plots, and the HTML pages."""
