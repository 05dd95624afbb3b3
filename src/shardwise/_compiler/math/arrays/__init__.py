"""Sorting, reductions, windows and Fourier transforms."""
