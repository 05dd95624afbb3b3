"""What can be worked out about a program, without changing it."""
