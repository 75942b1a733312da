"""The Triton kernels. No tile, split or order of sums depends on a step's other rows.

A tensor `x` with a row for each token comes with `x_stride`, and one that an op lacks is None.
"""
