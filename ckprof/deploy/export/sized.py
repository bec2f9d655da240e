"""Writes a built-in op's winners as one CUDA C++ file, which takes a size at run time."""

import random
from collections.abc import Iterator, Mapping, Sequence

from ckprof.core.errors import UsageError
from ckprof.core.plan import Kernel
from ckprof.core.symbols import text_of
from ckprof.core.target import Target
from ckprof.deploy.dispatch import Dispatch, Verified
from ckprof.deploy.export import cuda
from ckprof.deploy.export.preparation import Preparation
from ckprof.deploy.export.statements import formulas, parameters
from ckprof.deploy.open_plan import OpenPlan

_EVERY_SIZE_UP_TO = 1 << 15  # and a sample of those beyond it
_SAMPLE = 500  # of each range
_LIMIT = 1 << 31
_MOST_PLANS = 48
_ARITHMETIC = """\
inline int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }
inline int64_t bit_length(int64_t a) { return a ? 1 + bit_length(a / 2) : 0; }
"""  # noqa: E501
_CHOICE = """\
struct Plan {{
  decltype(&fits0) fits;
  decltype(&workspace_bytes0) workspace_bytes;
  decltype(&run0) run;
}};

inline const Plan* first_that_fits(int64_t size, std::initializer_list<int> numbers) {{
  static const Plan plans[] = {{{plans}}};
  for (const int number : numbers)
    if (plans[number].fits(size)) return &plans[number];
  return nullptr;
}}

// Each range of sizes has the nearest winner first, and then the others by their estimates.
inline const Plan* choose(int64_t size) {{
  if (size < 0) return nullptr;
{ranges}
  return nullptr;
}}

"""


def of_several(dispatch: Dispatch, target: Target, function: str, file: str) -> str:
    assert dispatch.size
    size, used = dispatch.size.name, _plans_in_use(dispatch)
    plans = [each.plan for each in used if each.plan]
    spaces = cuda.namespaces((kernel for plan in plans for kernel in plan.kernels), function)
    largest = max(dispatch.problems, key=lambda problem: problem.values()[size])
    value, tensors = largest.values()[size], largest.tensors()
    preparation = Preparation.shared_by(plans, tensors)
    functions = (
        _functions(number, each, used[each].instance.name, preparation, spaces)
        for number, each in enumerate(used)
    )
    choice = _CHOICE.format(
        plans=", ".join(f"{{fits{i}, workspace_bytes{i}, run{i}}}" for i in range(len(used))),
        ranges="\n".join(_ranges(dispatch, used)),
    )
    evidence = (
        f"{each.problem.label}: {each.instance.name}. {cuda.evidence(each, target)}"
        for each in dispatch.winners
    )
    notes = (
        f"\n// Those are the shapes at {size} = {value}. Both functions take any {size}, which "
        "comes before the workspace.\n// A size that the op does not have is cudaErrorInvalidValue."
    )
    names = "".join(f"{tensor.name}_, " for tensor in preparation.taken(tensors))
    plan = f"  const auto* plan = {function}_host::choose(size);\n  return plan"
    parts = {
        "title": cuda.comment(
            f"{dispatch.op.name} at any {size}, by the nearest of these winners:"
        ),
        "evidence": "\n// ".join(map(cuda.comment, evidence)),
        "notes": notes,
        "plans": "\n".join([_ARITHMETIC, *functions, choice]),
        "workspace": f"(int64_t size) {{\n{plan} ? plan->workspace_bytes(size) : 0;\n}}",
        "size_parameter": "int64_t size, ",
        "body": f"{plan} ? plan->run({names}size, workspace, stream) : cudaErrorInvalidValue;",
        "size_argument": f"{value}, ",
        "example_size": str(value),
    }
    return cuda.whole_file(parts, tensors, preparation, spaces, target, function, file)


def _plans_in_use(dispatch: Dispatch) -> dict[OpenPlan, Verified]:
    """Asks for the plans of many sizes. Each holds wherever its guards do."""
    assert dispatch.size
    used, drawn = dict[OpenPlan, Verified](), random.Random(0)
    bounds = zip(dispatch.starts, [*dispatch.starts[1:], _LIMIT], strict=True)
    large = [
        drawn.randrange(*x) for x in bounds if x[1] > _EVERY_SIZE_UP_TO for _ in range(_SAMPLE)
    ]
    for value in *range(_EVERY_SIZE_UP_TO), *large:
        try:
            found = dispatch.find(value)
        except UsageError:  # the op has no such size
            continue
        if not found and value < _EVERY_SIZE_UP_TO:
            found = dispatch.choose(value)
        if found:
            used[found[1]] = found[0]
        if len(used) > _MOST_PLANS or (found and not found[1].trace):
            raise UsageError(
                f"the kernels of {dispatch.op.name} are compiled for particular values of "
                f"{dispatch.size.name}; export each problem by itself"
            )
    return used


def _ranges(dispatch: Dispatch, used: Mapping[OpenPlan, Verified]) -> Iterator[str]:
    owners, ends = [*used.values()], dict[int, Sequence[int]]()
    for start, end in zip(dispatch.starts, [*dispatch.starts[1:], _LIMIT], strict=True):
        order = dispatch.order(start)
        ends[end] = [i for each in order for i, owner in enumerate(owners) if owner is each]
        if ends.get(start) == ends[end]:
            del ends[start]
    for end, numbers in ends.items():
        listed = ", ".join(map(str, numbers))
        yield f"  if (size < {end}) return first_that_fits(size, {{{listed}}});"


def _functions(
    number: int, opened: OpenPlan, name: str, preparation: Preparation, spaces: Mapping[Kernel, str]
) -> str:
    plan, trace, done = opened.plan, opened.trace, set[str]()
    assert plan
    assert trace
    lines = [f"// {name}", f"inline bool fits{number}(int64_t size) {{"]
    for guard in trace.guards.values():
        lines += *formulas([guard], done), f"  if (!{guard.name}) return false;"
    lines += "  return true;\n}", f"inline size_t workspace_bytes{number}(int64_t size) {{"
    nbytes = preparation.workspace_bytes(plan)
    lines += *formulas([nbytes], set()), f"  return {text_of(nbytes)};\n}}"
    last = "int64_t size, void* workspace, cudaStream_t stream"
    taken = parameters(preparation.taken(opened.tensors))
    lines.append(f"inline cudaError_t run{number}({taken}{last}) {{")
    return "\n".join([*lines, preparation.body(plan, opened.tensors, spaces), "}\n"])
