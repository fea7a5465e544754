"""Every kernel and CUDA graph."""
