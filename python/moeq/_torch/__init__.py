"""The PyTorch operators and modules."""
