"""The base classes of policies, and the built-in ones."""
