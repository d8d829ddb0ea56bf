"""Hugging Face checkpoints, presented as the GGUF files that they would be converted to. Start at checkpoint.py.

checkpoint.py               `Checkpoint`, the translation that each family subclasses
checkpoint_config.py        its settings for rope and sampling
checkpoint_head.py          its draft head
checkpoint_names.py         its names for weights
tower_checkpoint.py         `TowerCheckpoint`, the same for a vision tower
safetensors_reader.py       the weight files
sentence_transformers.py    an embedder's pooling and later stages
text_options.py             an embedder's length limit and case
"""
