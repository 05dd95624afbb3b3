"""JAX's transformations of an `ensemble` equation. Importing this registers them."""
