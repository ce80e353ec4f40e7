"""The current run: its seed and defaults, its directory, and the snapshot format."""
