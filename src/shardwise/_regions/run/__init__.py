"""Turn a plan into JAX code for one device, starting from `execution`."""
