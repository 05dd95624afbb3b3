"""Where processors differ in a result's bits, and how kernels make them agree."""
