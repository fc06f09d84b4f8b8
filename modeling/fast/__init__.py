"""Code that only adds speed. It is never needed to understand the models, and it imports neither of them.

`plan.py` decides what a call may skip, and hands the model's own loop its layers, memories and segments.
"""
