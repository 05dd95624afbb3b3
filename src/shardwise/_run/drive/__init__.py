"""Computing a recipe's members: `driver` loops, `chunks` cuts, and `engine` runs."""
