"""A second timer, made of PyTorch's graphs and events, which shares no code with ckprof's."""

import random
import statistics
import time

import torch

ROUNDS = 21
FEWEST_LAUNCHES = 12  # in one graph
ROTATED_BYTES = 120_000_000  # that the calls go round, so none is in the L2 at its next turn


def captured(calls):
    for call in calls:
        call()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in calls:
            call()
    return graph


def race(entries, fewest_launches=FEWEST_LAUNCHES):
    """Takes a list of calls for each name, and returns each name's median microseconds a call.

    The names take turns in shuffled order. As docs/method.md explains, each turn follows a wait for
    another stream, and starts at a random group of SMs. Here the read that empties the L2 moves
    that start, by its random count of blocks.
    """
    entries = {name: calls * -(-fewest_launches // len(calls)) for name, calls in entries.items()}
    graphs = {name: captured(calls) for name, calls in entries.items()}
    samples = {name: [] for name in graphs}
    rows = ROTATED_BYTES // 4096
    flushed, other = torch.zeros(2 * rows, 1024, device="cuda"), torch.cuda.Stream()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(ROUNDS):
        for name in random.sample(list(graphs), len(graphs)):
            time.sleep(0.005)
            with torch.cuda.stream(other):
                torch.cuda._sleep(1)
            torch.cuda.current_stream().wait_stream(other)
            flushed[: random.randrange(rows, 2 * rows)].sum(1)
            torch.cuda._sleep(1_500_000)  # while the host queues the graph
            start.record()
            graphs[name].replay()
            end.record()
            end.synchronize()
            samples[name].append(1e3 * start.elapsed_time(end) / len(entries[name]))
    return {name: statistics.median(each) for name, each in samples.items()}
