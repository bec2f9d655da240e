"""hipSPARSELt's YAML test files, read as they are."""
