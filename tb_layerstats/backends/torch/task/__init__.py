"""What a PyTorch loop shows of its data, its loss and its own mistakes."""
