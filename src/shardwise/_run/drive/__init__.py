"""Computing a job's members: `driver` loops, `chunks` cuts, and `engine` runs."""
