"""Complex numbers, in terms of real ones."""
