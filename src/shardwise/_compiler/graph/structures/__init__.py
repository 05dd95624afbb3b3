"""Primitives that hold jaxprs, change nothing, or depend on a key's generator."""
