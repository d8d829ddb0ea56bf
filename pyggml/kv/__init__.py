"""The KV cache: which cell holds what (`cells`, `store`, `prefixes`) and the keys and values themselves (`buffers`)."""
