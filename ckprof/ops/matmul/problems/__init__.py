"""What the products compute: their fields, tensors and references."""
