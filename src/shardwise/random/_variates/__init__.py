"""Algorithms for one variate or one pick, which the samplers share."""
