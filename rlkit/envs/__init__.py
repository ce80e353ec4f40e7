"""Env recipes, specs and flat views of spaces."""
