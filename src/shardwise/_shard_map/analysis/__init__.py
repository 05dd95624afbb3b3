"""Questions about a traced body. Nothing here changes a jaxpr."""
