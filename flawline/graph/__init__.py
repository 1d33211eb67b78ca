"""ONNX rewriting: FP16 conversion, INT8 Q/DQ insertion and the batch size."""
