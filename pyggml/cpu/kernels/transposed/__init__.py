"""The products of a backward pass, which sum over the rows of a matrix and not along them.

product.py   rows times a matrix as it is stored; start here
squares.py   turns 32 by 32 weights of any type and layout into panels whose lanes are columns
experts.py   the gradient of the experts themselves
"""

from pyggml.cpu.kernels.transposed import experts, product

OPS = {**product.OPS, **experts.OPS}
