"""PyTorch's recorded outputs, and the parity gate that compares any backend's outputs with them."""
