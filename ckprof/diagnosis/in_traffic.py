"""Finds the faults that show in the counts of accesses and of active lanes."""

from collections.abc import Iterator, Mapping
from math import prod

from ckprof.backends.emulator.tracing import Use
from ckprof.diagnosis.costs import NOTICEABLE, Cost, heaviest_line
from ckprof.diagnosis.evidence import KernelEvidence
from ckprof.diagnosis.model import SCHEDULERS, Model
from ckprof.diagnosis.traffic import Traffic

_FAR_MORE = 1.9  # times the ideal
_FREE_SECTORS = 4  # of a request, which take one cycle however few of their bytes are used
_FEW_LANES = 20  # of 32
_BLOCK_INSTRUCTIONS = 4  # in a basic block, roughly
_MOST_LINES = 3  # for one kind of finding
_CROWD = 64  # atomics at one address
_GLOBAL = {Use.GLOBAL_LOAD: "load", Use.GLOBAL_STORE: "store"}
_SHARED = {Use.SHARED_LOAD: "load", Use.SHARED_STORE: "store"}


def uncoalesced(kernel: KernelEvidence, model: Model) -> Iterator[Cost]:
    lines = (x for x in kernel.traffic if x.use in _GLOBAL)
    fair = {line: max(line.ideal, _FREE_SECTORS * line.requests) for line in lines}
    for line, share in _worst(_excess(fair), model):
        text = (
            f"A warp's {_GLOBAL[line.use]} touches {line.cost / line.requests:.3g} sectors of 32 "
            f"bytes, where its bytes need {line.ideal / line.requests:.3g}. Have neighbouring "
            "threads access neighbouring addresses, or reorder the data through shared memory."
        )
        yield Cost("uncoalesced", share, text, line.place)


def bank_conflicts(kernel: KernelEvidence, model: Model) -> Iterator[Cost]:
    fair = {line: line.ideal for line in kernel.traffic if line.use in _SHARED}
    for line, share in _worst(_excess(fair), model):
        text = (
            f"A warp's shared {_SHARED[line.use]} takes {line.cost / line.requests:.3g} "
            f"wavefronts, where its bytes need {line.ideal / line.requests:.3g}. Pad the array's "
            "rows or swizzle its columns, so that the lanes reach different banks."
        )
        yield Cost("bank-conflicts", share, text, line.place)


def divergence(kernel: KernelEvidence, model: Model) -> Iterator[Cost]:
    code = [line for line in kernel.traffic if line.use is Use.CODE]
    # Where TMA feeds a kernel, single lanes wait for it by design.
    if not code or kernel.has(r"UTMA\w*|UBLKCP"):
        return
    lanes = sum(line.lanes for line in code) / sum(line.requests for line in code)
    idle = {line: line.requests - line.lanes / 32 for line in code}
    cycles = sum(idle.values()) * (1 if kernel.counted else _BLOCK_INSTRUCTIONS) / SCHEDULERS
    share = min(model.share(cycles), 1 - lanes / 32)
    if lanes <= _FEW_LANES and share >= 2 * NOTICEABLE:
        line = max(idle, key=idle.__getitem__)
        text = (
            f"{line.lanes / line.requests:.3g} of a warp's 32 lanes are active here, and "
            f"{lanes:.3g} over the whole kernel. Have the threads of a warp take the same "
            "branches and equally many trips, or share the work among all lanes."
        )
        yield Cost("divergence", share, text, line.place)


def atomics(kernel: KernelEvidence, model: Model) -> Iterator[Cost]:
    advice = "Add them up within each warp and block first, and make one atomic for the total."
    for line in kernel.traffic:
        is_serial = line.use is Use.SHARED_ATOMIC and line.cost >= 8 * line.ideal
        if is_serial and (share := model.share(line.cost - line.ideal)) >= NOTICEABLE:
            turns = f"A warp's shared atomic takes {line.cost / line.requests:.3g} turns."
            yield Cost("atomics", share, f"{turns} {advice}", line.place)
    if kernel.counters and kernel.counters.get("atomic_percent", 0) < 100 * NOTICEABLE:
        return
    if crowded := [line for line in kernel.emulated if _is_crowded(line, kernel, model)]:
        line = max(crowded, key=lambda each: each.hottest)
        # The whole GPU waits for one address, which takes an atomic each cycle.
        share = model.share(line.hottest * model.target.multiprocessors)
        text = (
            f"About {line.hottest:,.0f} of {line.lanes:,.0f} atomics meet at one address. {advice}"
        )
        if share >= NOTICEABLE:
            yield Cost("atomics", share, text, line.place)
    elif (busy := kernel.counters.get("atomic_percent", 0)) >= 50 and not kernel.emulated:
        place = heaviest_line(x for x in kernel.code if x.opcode.startswith(("RED", "ATOM")))
        text = f"One slice of the L2 works on atomics for {busy:.0f}% of the time. {advice}"
        yield Cost("atomics", busy / 100, text, place)


def _is_crowded(line: Traffic, kernel: KernelEvidence, model: Model) -> bool:
    """Says whether adding up first would help. It does not where one lane acts for a warp."""
    if line.use is not Use.GLOBAL_ATOMIC or line.lanes < 4 * line.requests:
        return False
    loads = sum(each.lanes for each in kernel.emulated if each.use is Use.GLOBAL_LOAD)
    threads = prod(kernel.launch.block) if kernel.launch else 32
    is_each_block_repeating = line.hottest >= 4 * line.lanes / threads
    return line.hottest >= _CROWD and (is_each_block_repeating or 4 * line.lanes >= loads)


def _excess(fair: Mapping[Traffic, float]) -> dict[Traffic, float]:
    return {line: line.cost - x for line, x in fair.items() if line.cost >= _FAR_MORE * x}


def _worst(excess: Mapping[Traffic, float], model: Model) -> Iterator[tuple[Traffic, float]]:
    """Yields the lines that waste most, with their shares, if all the waste is noticeable."""
    ranked = sorted(excess, key=excess.__getitem__, reverse=True)
    if model.share(sum(excess.values())) >= NOTICEABLE:
        for line in ranked[:_MOST_LINES]:
            if 4 * excess[line] >= excess[ranked[0]]:
                yield line, model.share(excess[line])
