"""Records to files, tables and gates."""
