"""GELU in its tanh form, and its gradient."""

SUMMARIES = {
    "gelu": "y = gelu(x), in the tanh form",
    "gelu-backward": "dx = dy * gelu'(x)",
}
