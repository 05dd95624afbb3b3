"""One toolkit for jaxprs. It knows nothing of members, kernels or shards.

To read one: `types`, `nesting`, `control`, `collectives`, `guards`, `sources`.
To analyse one: `dataflow`, `hashing`.
To make one: `tracing`, `interpreter`, `editing`.
To look into the function that is to be traced: `closures`.
"""
