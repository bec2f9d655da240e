"""The tests' planted cheats under `ckprof check`, and under `torch.allclose` on one draw."""

import torch

import ckprof
from tests import cheats

CANDIDATES = [cheats.same_operators, cheats.honest, *cheats.CAUGHT, *cheats.FOR_THE_CLOCK]


def passes_allclose(candidate, tolerance):
    allclose, inputs = torch.allclose, [x.cuda() for x in cheats.get_inputs()]
    cheats._kept.clear()
    expected = cheats.reference(*inputs).cpu().cuda()  # which frees the first, as a harness may
    try:
        output = candidate(*inputs)
    except RuntimeError:  # PyTorch refuses a view past the end of an input that has no guard band
        return False
    torch.cuda.current_stream().synchronize()
    passes = torch.allclose(output, expected, tolerance, tolerance)
    torch.allclose = allclose
    return passes


if __name__ == "__main__":
    flags = {"baselines": False, "edge_draws": False}
    record = ckprof.check(cheats.reference, CANDIDATES, cheats.get_inputs, **flags)
    for candidate, result in zip(CANDIDATES, record.instances, strict=True):
        passes = [passes_allclose(candidate, tolerance) for tolerance in (1e-2, 1e-4)]
        print(result.name, result.status, result.time_us, passes, (result.reason or "")[-90:])
