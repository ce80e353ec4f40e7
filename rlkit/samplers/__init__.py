"""The sampler, its step loop, and where that loop runs."""
