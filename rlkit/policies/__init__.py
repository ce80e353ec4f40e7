"""Policies: encoders, heads, and the public classes that are made of them."""
