"""The CPU backend: plans a graph into steps, and runs their kernels on a team of threads."""
