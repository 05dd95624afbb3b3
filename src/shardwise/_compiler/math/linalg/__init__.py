"""Factorisations and solvers. They follow LAPACK, whose results XLA gives."""
