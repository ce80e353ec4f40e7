"""Value estimates and advantages."""
