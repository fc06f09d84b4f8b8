"""Optional C++ kernels for CPUs, which attach to the fast path. Their source is in `csrc/`.

Each file here checks the shapes, strides and dtypes of its tensors, and then passes their addresses. For anything that
a kernel does not cover, it returns None, and the PyTorch code runs.
"""
