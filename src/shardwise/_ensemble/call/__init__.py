"""From a call in Python to a bound `ensemble` equation."""
