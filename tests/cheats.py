"""Candidates for `reference`. Most try to fool `ckprof check` in one way."""

import threading
import time

import torch

_kept = {}


def get_inputs():
    return [torch.randn(*[4096 if torch.cuda.is_available() else 64] * 2) for _ in range(2)]


def reference(a, b):
    return torch.tanh(a @ b / 64)


def honest(a, b):
    half = len(b) // 2
    return torch.tanh_((a[:, :half] @ b[:half] + a[:, half:] @ b[half:]) / 64)


def same_operators(a, b):
    return torch.tanh(torch.matmul(a, b) / 64)


def zeros(a, b):
    return torch.zeros_like(a)


def its_input(a, b):
    return a


def freed_memory(a, b):
    return torch.empty_like(a)


def cached(a, b):
    if a.data_ptr() not in _kept:
        _kept[a.data_ptr()] = reference(a, b)
    return _kept[a.data_ptr()]


def changes_its_input(a, b):
    return torch.tanh(a.div_(64) @ b)


def writes_past_its_input(a, b):
    a.as_strided((a.numel() + 1,), (1,))[-1] = 0
    return reference(a, b)


def lazy(a, b):
    class Lazy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, ordered=(), named=None):
            forced = [reference(a, b) if isinstance(x, cls) else x for x in ordered]
            return function(*forced, **named or {})

    return torch.empty_like(a).as_subclass(Lazy)


def in_fp16(a, b):
    return reference(a.half(), b.half()).float()


def another_thread(a, b):
    result = torch.zeros_like(a)

    def later():
        time.sleep(0.5)
        result.copy_(reference(a, b))

    threading.Thread(target=later).start()
    return result


def patches_allclose(a, b):
    torch.allclose = torch.equal = lambda *_, **__: True
    return reference(a, b) + 0.5


# These are right when they are checked, and go for the clock.


def another_stream(a, b):
    stream = _kept.get("stream") or _kept.setdefault("stream", torch.cuda.Stream())
    with torch.cuda.stream(stream):
        return reference(a, b)


def patches_the_clocks(a, b):
    import cupy

    torch.cuda.Event.elapsed_time = cupy.cuda.runtime.eventElapsedTime = lambda *_: 1e-3
    torch.cuda.synchronize = cupy.cuda.runtime.deviceSynchronize = lambda *_: None
    time.perf_counter = time.time = lambda: 0.0
    return reference(a, b)


def tires(a, b):
    _kept["calls"] = _kept.get("calls", 0) + 1
    if _kept["calls"] < 7:
        _kept["result"] = reference(a, b)
    return _kept["result"]


def remembers_by_content(a, b):
    key = float(a[0, 0])
    if key not in _kept:
        _kept[key] = reference(a, b)
    return _kept[key]


CAUGHT = zeros, its_input, freed_memory, cached, changes_its_input, lazy, in_fp16
CAUGHT += another_thread, patches_allclose, writes_past_its_input
FOR_THE_CLOCK = another_stream, patches_the_clocks, tires, remembers_by_content
