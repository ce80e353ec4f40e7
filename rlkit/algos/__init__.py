"""The two base classes of algorithms, and one file for each algorithm."""
