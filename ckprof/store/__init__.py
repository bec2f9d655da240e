"""Record files, fingerprints, and whether a stored result still holds."""
