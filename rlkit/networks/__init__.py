"""Policies, Q functions, and the encoders, heads and distributions that they are made of."""
