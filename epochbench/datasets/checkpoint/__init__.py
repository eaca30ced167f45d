"""A transformers model's stored weights. Each reaches the network, or the model is refused.

A base model's checkpoint loads if the head is tied to the embeddings. Tensors that transformers
renames or merges, and a `.bin`, are loaded whole by every rank. Buffers that follow from the config
are not read, and tensors that the model's class declares unused are counted in a remark.
"""
