"""Building TensorRT engines and running them on a CUDA device."""
