"""Context, pipeline and expert parallelism, for the models of transformers."""
