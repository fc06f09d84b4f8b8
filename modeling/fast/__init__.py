"""Code that only adds speed. It is never needed to understand the models, and it imports neither of them.

`dispatch.py` decides whether a call may take the fast path, and `stack.py` runs the model's own layers on it.
"""
