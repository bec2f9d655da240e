"""The products of a Hugging Face model, from its config.json."""
