"""The copies of an env that a process holds: building, seeding, saving and closing them."""
