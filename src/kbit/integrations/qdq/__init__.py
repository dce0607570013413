"""The QDQ form of ONNX: integers and scales around its standard operators."""
