"""Writes winners in forms that need nothing of ckprof."""
