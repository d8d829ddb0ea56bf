"""The model architectures, one a file."""
