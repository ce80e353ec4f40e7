"""A policy as an ONNX file, and its episodes as video."""
