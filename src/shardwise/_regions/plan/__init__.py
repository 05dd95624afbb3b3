"""Cut a member into steps: `backends`, then `planning`, which asks `scheduling`."""
