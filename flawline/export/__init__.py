"""From a checkpoint to a verified bundle: the ONNX graphs, the golden outputs and the files for servers."""
