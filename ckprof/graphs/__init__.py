"""Finds ckprof's ops in the graphs that Dynamo captures. Its modules import PyTorch."""
