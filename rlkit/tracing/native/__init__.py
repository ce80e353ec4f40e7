"""Running a program's calls as machine code, which Numba compiles.

A program becomes a table of instructions, each a kernel with its arguments. Addresses, sizes and
numbers are all arguments, so a kernel serves every network and every batch, and is compiled once.

- fusion.py: joins elementwise calls into formulas.
- translation.py: finds each call's instructions. Those of products.py call BLAS.
- instructions.py: runs a table of instructions, with the help of second_core.py.
- loops.py: writes the kernel that computes a formula over arrays.
- kernels.py: the other kernels, and the functions that formulas use. Only this uses Numba.
- cache.py: keeps compiled kernels on disk, and loads them.
"""
