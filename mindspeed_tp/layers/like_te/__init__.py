"""Our own layers with the parameters and arguments of Transformer Engine's, which they lack."""
