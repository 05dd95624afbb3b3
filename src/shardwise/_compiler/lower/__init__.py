"""Turns the graph into lane IR. The rules for single primitives are in `rules`."""
