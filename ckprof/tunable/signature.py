"""Writes C++ that refuses arguments which a user's kernel would read as something else."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from ckprof.core.dtypes import DType
from ckprof.core.errors import UsageError
from ckprof.core.plan import Argument, Pointer, round_up
from ckprof.tunable.arguments import Out, lowered
from ckprof.tunable.structs import Members

# What a pointer points to, where that settles the type. Structs, vectors and bytes settle nothing.
_FLOATS = {DType.FP32: 1, DType.FP64: 2, DType.FP16: 3, DType.BF16: 4}
_INTEGERS = {DType.INT32: 5, DType.INT64: 6}

# Its names are unlikely ones, as the user's macros are in force.
_SIGNATURE = """#line 1 "arguments"
template <class ckprof_t> struct ckprof_bare { using ckprof_type = ckprof_t; };
template <class ckprof_t> struct ckprof_bare<const ckprof_t> : ckprof_bare<ckprof_t> {};
template <class ckprof_t> struct ckprof_bare<ckprof_t&> : ckprof_bare<ckprof_t> {};
template <class ckprof_t> struct ckprof_bare<ckprof_t* __restrict__> : ckprof_bare<ckprof_t*> {};
template <class ckprof_t> struct ckprof_bare<ckprof_t* const __restrict__> : ckprof_bare<ckprof_t*> {};
template <class ckprof_t> using ckprof_plain = typename ckprof_bare<ckprof_t>::ckprof_type;
template <class ckprof_t> constexpr int ckprof_kind = sizeof(ckprof_t);
template <class ckprof_t> constexpr int ckprof_kind<ckprof_t*> = 0;
template <> constexpr int ckprof_kind<float> = -4;
template <> constexpr int ckprof_kind<double> = -8;
template <class ckprof_t> constexpr int ckprof_pointee = 0;
template <class ckprof_t> constexpr int ckprof_pointee<const ckprof_t*> = ckprof_pointee<ckprof_t*>;
template <> constexpr int ckprof_pointee<float*> = 1;
template <> constexpr int ckprof_pointee<double*> = 2;
#ifdef __CUDA_FP16_TYPES_EXIST__
template <> constexpr int ckprof_pointee<__half*> = 3;
#endif
#ifdef __CUDA_BF16_TYPES_EXIST__
template <> constexpr int ckprof_pointee<__nv_bfloat16*> = 4;
#endif
template <> constexpr int ckprof_pointee<int*> = 5;
template <> constexpr int ckprof_pointee<long*> = 6;
template <> constexpr int ckprof_pointee<long long*> = 6;
template <int ckprof_i, class ckprof_t, class... ckprof_r> struct ckprof_nth : ckprof_nth<ckprof_i - 1, ckprof_r..., int> {};
template <class ckprof_t, class... ckprof_r> struct ckprof_nth<0, ckprof_t, ckprof_r...> : ckprof_bare<ckprof_t> {};
template <class... ckprof_t> struct ckprof_signature {
  static constexpr int ckprof_count = sizeof...(ckprof_t);
  template <int ckprof_i> using ckprof_parameter = typename ckprof_nth<ckprof_i, ckprof_t..., int>::ckprof_type;
};
template <class ckprof_r, class... ckprof_t>
__device__ ckprof_signature<ckprof_t...> ckprof_signature_of(ckprof_r (*)(ckprof_t...));
#ifdef __CUDACC_RTC__  // NVRTC 13.0 has no __builtin_offsetof
#define ckprof_offset(member) (size_t)__INTADDR__(&((ckprof_s*)0)->member)
#else
#define ckprof_offset(member) __builtin_offsetof(ckprof_s, member)
#endif
"""  # noqa: E501

# It holds of a struct that has no such member, whose layout only its size then vouches for.
_MEMBER = """template <class ckprof_s, class = void> constexpr bool {check} = true;
template <class ckprof_s> constexpr bool {check}<ckprof_s, decltype(void(((ckprof_s*)0)->{member}))> = {condition};
"""  # noqa: E501


def signature_check(
    entry: str, arguments: Sequence[tuple[str, Any]], declared: Mapping[str, Any]
) -> str:
    """`arguments` has the name and the value of each, as the description gives them."""
    of, count = f"decltype(ckprof_signature_of(&{entry}))", len(arguments)
    checks = [(f"{of}::ckprof_count == {count}", f"it does not take {count} arguments")]
    helpers, other_count = "", f"{of}::ckprof_count != {count}"
    for place, (name, value) in enumerate(arguments):
        c_type = f"{of}::ckprof_parameter<{place}>"
        for member, condition, message in _member_checks(value, declared, "", 0):
            check = f"ckprof_member{len(checks)}"
            helpers += _MEMBER.format(check=check, member=member, condition=condition)
            message = f"the field {name}.{member} {message}"
            checks.append((f"{other_count} || {check}<{c_type}>", message))
        fits, what = _fit(c_type, name, value, declared)
        message = f"parameter {place + 1} does not fit {name}, which is {what}"
        checks.append((f"{other_count} || {fits}", message))
    asserts = (f'static_assert({condition}, "{message}");\n' for condition, message in checks)
    return _SIGNATURE + helpers + "".join(asserts)


def count_check(entry: str, arguments: Sequence[tuple[str, Any]]) -> str:
    """Returns the check of a function on PyTorch's tensors, which may return any of the outputs."""
    if struct := next((name for name, x in arguments if isinstance(x, Members)), None):
        raise UsageError(f"{struct} is a Struct, which a function on PyTorch's tensors cannot take")
    most, outputs = len(arguments), sum(isinstance(value, Out) for _, value in arguments)
    count = f"ckprof::count_of(&{entry})"
    message = f"it takes neither the {most} arguments, nor those without the Out that it returns"
    condition = f"{most - outputs} <= {count} && {count} <= {most}"
    return f'#line 1 "arguments"\nstatic_assert({condition}, "{message}");\n'


def _fit(c_type: str, name: str, value: Any, declared: Mapping[str, Any]) -> tuple[str, str]:
    """Returns the condition under which a C type reads the value rightly, and what the value is."""
    kind, argument = f"ckprof_kind<{c_type}>", lowered(name, value, declared)
    if value is None:
        return f"{kind} == 0", "a null pointer"
    if isinstance(argument, Pointer):
        dtype = value.tensor(name).dtype
        fits = f"({kind} == 0 && !({_misreadings(dtype)} >> ckprof_pointee<{c_type}> & 1))"
        return fits, f"a tensor of {dtype}"
    size = _size_and_alignment(argument)[0]
    if isinstance(value, Members):
        last = [*value.names][-1]
        return f"{kind} == {size}", f"a struct of {size} bytes that ends with the field {last}"
    if isinstance(argument, tuple):
        return f"{kind} == {size}", f"an array of {size} bytes"
    assert isinstance(argument, np.generic)
    if isinstance(argument, np.void):
        return f"{kind} == {size}", f"a struct of {size} bytes"
    what = f"{argument.dtype}: a NumPy scalar, such as numpy.int64({name}), sets its type"
    return f"{kind} == {-size if argument.dtype in ('f4', 'f8') else size}", what


def _member_checks(
    struct: Any, declared: Mapping[str, Any], path: str, offset: int
) -> Iterator[tuple[str, str, str]]:
    """Yields each field's path, a condition on that member of `ckprof_s`, and what else is so."""
    for field, name in struct.names.items() if isinstance(struct, Members) else ():
        value, member = declared[name], path + field
        size, alignment = _size_and_alignment(argument := lowered(name, value, declared))
        offset, access = round_up(offset, alignment), f"((ckprof_s*)0)->{member}"
        yield from _member_checks(value, declared, f"{member}.", offset)
        fits, what = _fit(f"ckprof_plain<decltype({access})>", name, value, declared)
        yield member, fits, f"does not fit its member, as it is {what}"
        if type(argument) is tuple and not isinstance(value, Members):
            fits, what = _fit(f"ckprof_plain<decltype({access}[0])>", name, argument[0], declared)
            yield f"{member}[0]", fits, f"does not fit its member, as it is {what}"
        place = f"ckprof_offset({member}) == {offset}"
        yield member, place, f"lies at byte {offset}, and its member does not; check their order"
        offset += size


def _size_and_alignment(argument: Argument) -> tuple[int, int]:
    if isinstance(argument, np.generic):
        return argument.itemsize, argument.dtype.alignment
    if type(argument) is not tuple:
        return 8, 8
    end, widest = 0, 1
    for size, alignment in map(_size_and_alignment, cast(tuple[Argument, ...], argument)):
        end, widest = round_up(end, alignment) + size, max(widest, alignment)
    return round_up(end, widest), widest


def _misreadings(dtype: DType) -> int:
    """Returns a bit for each wrong pointee. Integers may carry packed or reinterpreted elements."""
    if dtype is DType.UINT8:  # raw memory
        return 0
    wrong = _FLOATS | _INTEGERS if dtype in _INTEGERS else _FLOATS
    return sum(1 << code for other, code in wrong.items() if other is not dtype)
