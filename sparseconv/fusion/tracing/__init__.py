"""The front end for any `forward`: a graph from the operations that it calls.

The `forward` itself runs on every call, so its branches, attributes and side effects are never
stale. Convolutions, norms, sums and activations return a `Deferred` and add a node to a graph.
Before any other operation can read or change a floating-point tensor, that graph is *flushed*: its
cached plan runs, and each `Deferred` that is still held becomes its result.
"""
