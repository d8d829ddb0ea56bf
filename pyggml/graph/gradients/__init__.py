"""Gradients, as lazy tensors made of ordinary ops.

backward.py   `grad`: walks a graph from its end; start here
rules.py      the one table of rules, joined from a file for each family of ops
writes.py     rewrites in-place ops as pure ones, before the walk
"""
