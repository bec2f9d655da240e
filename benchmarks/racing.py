"""Times libraries beside each other with PyTorch's graphs and events, apart from ckprof's timer."""

import random
import statistics
import time
from collections import defaultdict

import torch

ROUNDS = 7
ROTATED_BYTES = 120e6  # that a library goes round, so none is in the L2 at its next turn


def race(layers, x):
    """Returns each library's median microseconds a launch. They take turns in shuffled order."""
    graphs, times = {}, defaultdict(list)
    for name, copies in layers.items():
        calls = copies * -(-12 // len(copies))
        for layer in copies:
            layer(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for layer in calls:
                layer(x)
        graphs[name] = graph, len(calls)
    for _ in range(1 + ROUNDS):
        for name, (graph, launches) in random.sample([*graphs.items()], len(graphs)):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            time.sleep(0.005)
            torch.cuda._sleep(1_500_000)  # which hides the host's time
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times[name].append(1e3 * start.elapsed_time(end) / launches)
    return {name: statistics.median(each[1:]) for name, each in times.items()}
