"""The ways to trace a call, and to run what comes of it."""
