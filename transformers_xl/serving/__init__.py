"""The `export` command: a folder that ONNX Runtime serves without PyTorch."""
