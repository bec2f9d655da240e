"""A PyTorch reference and its candidates as an op. PyTorch is imported in workers alone."""
