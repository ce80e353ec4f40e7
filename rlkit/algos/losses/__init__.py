"""Loss terms that a first-order algorithm adds to its own."""
