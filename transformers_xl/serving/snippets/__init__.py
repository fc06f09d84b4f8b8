"""The code in an exported folder. A module with a `Predictor` is joined with those that it imports from here.

They may import only onnxruntime, tokenizers and NumPy. So they repeat how `tasks/formats/` reads a text and decodes the
outputs, and each export checks that the two agree.
"""
