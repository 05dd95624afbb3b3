"""One call of a mapped function: its arguments, their specs, and the mesh."""
