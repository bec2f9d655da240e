"""Computes attention's forward pass, over whole sequences or against a paged cache."""

SUMMARIES = {
    "attention": "o = softmax(scale q @ k^T + mask) @ v, with grouped KV heads and ragged batches",
    "attention-decode": "Attention of one new query a sequence, against a paged cache",
}
