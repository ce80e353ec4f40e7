"""Updates of built-in MLPs in closed form. Each gives what the plain code beside its call gives."""
