"""Exponentials, logarithms, powers and trigonometry, of real scalars."""
