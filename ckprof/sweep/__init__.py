"""Sweep files to tasks, and tasks to records: here, on several GPUs, or on a cluster."""
