"""Starting and resuming runs; variants; presets."""
