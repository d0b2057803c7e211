"""`guard`, which loads PyTorch's adapter when it is called."""
