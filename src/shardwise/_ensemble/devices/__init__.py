"""Where an ensemble runs: on which devices, of which hosts."""
