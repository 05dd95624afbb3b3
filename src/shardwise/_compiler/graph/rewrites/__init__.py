"""Changes to a graph that keep its meaning. Each works in place, or on one node."""
