"""From lane IR to machine code that XLA can call."""
