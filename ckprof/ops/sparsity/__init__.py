"""Making a matrix 2:4 sparse, and storing it so."""

SUMMARIES = {
    "prune": "keep two of every four elements along k, or check for that",
    "compress": "a 2:4 matrix to its values and their places",
}
