"""Times CUDA graphs between two events, while a blocking kernel hides the host's time."""

import random
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from ckprof.backends.base import Backend, Work
from ckprof.backends.cuda import graphs
from ckprof.compilers.base import Binary
from ckprof.core.errors import Unsupported
from ckprof.core.plan import Call, Kernel, KernelLaunch, Plan, ceil_div

_SOURCE = Path(__file__).with_suffix(".cu")
_NOTHING = KernelLaunch(Kernel(_SOURCE, "nothing"), (1,), (1,), ())
_FLUSH_THREADS = 256
_SCATTER_WARPS, _STARTS = 32, 16
_PRIMING_BURSTS, _PRIMING_LAUNCHES = 16, 256  # an H100 needs 8 bursts, of 2 ms in all


class GraphTimer:
    def __init__(self, backend: Backend, stream: Any, gpu_id: str) -> None:
        self._backend, self._stream, self._gpu_id = backend, stream, gpu_id
        self._start, self._end = runtime.eventCreate(), runtime.eventCreate()
        self._random = random.Random(0)
        # Taken now, as code that is timed later may patch a library's functions.
        self._record, self._elapsed = runtime.eventRecord, runtime.eventElapsedTime

    def capture(self, work: Sequence[Work], *, strict: bool = False) -> Work:
        graph = self._graph_of(work, strict=strict)
        graph.upload(self._stream)
        return partial(graph.launch, self._stream)

    def launches(self, work: Sequence[Work]) -> list[tuple[KernelLaunch, Binary]]:
        try:
            graph = self._graph_of(work, strict=False)
            return list(graphs.launches_in(graph.graph))
        except (Unsupported, RuntimeError):  # a driver before CUDA 12.3 cannot name a kernel
            return []

    def power(self, burst: Callable[[], float]) -> dict[str, float | str]:
        from ckprof.backends.cuda.power import under_load

        return under_load(self._gpu_id, burst)

    def _graph_of(self, work: Sequence[Work], *, strict: bool) -> Any:
        mode = runtime.streamCaptureModeThreadLocal if strict else runtime.streamCaptureModeRelaxed
        self._stream.begin_capture(mode)
        try:
            try:
                for queue in work:
                    queue()
            finally:
                graph = self._stream.end_capture()
        except runtime.CUDARuntimeError as error:
            raise Unsupported(f"no graph can hold it: {error}") from None
        return graph

    def seconds(self, work: Sequence[Work], *, flush: bool = False, waits: bool = False) -> float:
        released, block = self._blocker
        released[0] = waits
        self._wait_for_another_stream()
        if flush:
            self._flush()
        self._random.choice(self._scatterers)()
        block()
        self._record(self._start, self._stream.ptr)
        for queue in work:
            queue()
        self._record(self._end, self._stream.ptr)
        released[0] = 1
        self._backend.synchronize()
        return float(self._elapsed(self._start, self._end)) / 1e3

    def prime(self) -> None:
        """Runs empty bursts, as a wait for another stream takes effect only 8 bursts later."""
        for _ in range(_PRIMING_BURSTS):
            self.seconds([self._empty_burst])

    def is_shared(self) -> bool:
        found, watch = self._watcher
        watch()
        self._backend.synchronize()
        return bool(found[0])

    def _wait_for_another_stream(self) -> None:
        """Puts the GPU into the state in which programs find it.

        Once a stream has waited for another, as at any capture of PyTorch's, every launch takes
        longer, until the GPU next serves another process. So each burst needs a wait of its own.
        """
        stream, launch = self._other_stream
        launch({}, stream.ptr)
        self._stream.wait_event(stream.record())

    @cached_property
    def _other_stream(self) -> tuple[Any, Call]:
        return cupy.cuda.Stream(non_blocking=True), self._backend.bind(Plan((_NOTHING,)), ()).whole

    @cached_property
    def _empty_burst(self) -> Work:
        return self.capture([self._backend.bind_own(_NOTHING)] * _PRIMING_LAUNCHES)

    @cached_property
    def _scatterers(self) -> list[Work]:
        """Returns launches that each leave the GPU's block scheduler at another place.

        The scheduler fills one group of SMs, a GPC, after another. Where it starts decides which
        blocks are neighbours, and so the time of some kernels. Launches of a single wave seldom
        move the start, so without these all rounds could be lucky together.
        """
        target, threads = self._backend.target, 32 * _SCATTER_WARPS
        wave = target.multiprocessors * (target.resident_warps // _SCATTER_WARPS)
        early = (wave * each // _STARTS for each in range(_STARTS))
        return [self._bind("scatter", wave + 1, threads, block) for block in early]

    @cached_property
    def _blocker(self) -> tuple[Any, Work]:
        return self._with_flag("block")

    @cached_property
    def _watcher(self) -> tuple[Any, Work]:
        return self._with_flag("find_gaps")

    def _with_flag(self, entry: str) -> tuple[Any, Work]:
        flag = np.frombuffer(cupy.cuda.alloc_pinned_memory(4), np.int32, 1)
        return flag, self._bind(entry, 1, 1, flag.ctypes.data)

    @cached_property
    def _flush(self) -> Work:
        blocks = ceil_div(2 * self._backend.target.l2_bytes, 16 * _FLUSH_THREADS)
        self._zeros = self._backend.allocate(blocks * 16 * _FLUSH_THREADS)
        self._backend.fill(self._zeros.ptr, 0, blocks * 16 * _FLUSH_THREADS)
        return self._bind("flush", blocks, _FLUSH_THREADS, self._zeros.ptr)

    def _bind(self, entry: str, blocks: int, threads: int, address: int) -> Work:
        launch = KernelLaunch(Kernel(_SOURCE, entry), (blocks,), (threads,), (np.uint64(address),))
        return self._backend.bind_own(launch)
