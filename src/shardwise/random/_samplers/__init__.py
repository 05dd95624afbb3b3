"""The samplers, a family to a file.

Each is a function from a `Request` to its draw, under `@sampler(jax.random.name)`.
To add one, write that function, and import it in `shardwise.random`.
"""
