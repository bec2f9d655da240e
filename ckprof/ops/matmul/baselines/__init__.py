"""What the products are measured against."""
