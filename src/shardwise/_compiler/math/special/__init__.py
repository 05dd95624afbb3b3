"""Special functions of real scalars."""
