"""The rules that lower primitives to lane IR, a module for each family."""
