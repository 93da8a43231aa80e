"""PyTorch's side of the benchmark. Each model is the twin of one in bench/workloads."""
