"""A transformers model's stored weights. Each reaches the network, or the model is refused."""
