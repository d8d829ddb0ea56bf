"""The kernels, a file for each family of ops. Each file also lowers its ops: it adds their steps to a plan."""
