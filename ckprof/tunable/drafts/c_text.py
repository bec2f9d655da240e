"""Reads types, definitions and launches from the text of a CUDA file, without compiling it."""

import re
from typing import NamedTuple

from ckprof.compilers.declarations import declarations
from ckprof.tunable.arguments import DTYPES
from ckprof.tunable.functions import Function, listed

# The first that a C type has decides.
_DTYPES = {
    r"__half2?|half2?|Half": "fp16",
    r"(__)?nv_bfloat162?|BFloat16": "bf16",
    r"float[234]?": "fp32",
    r"double[234]?": "fp64",
    r"bool": "bool",
    r"size_t|uint64_t|unsigned long": "uint64",
    r"int64_t|long|ptrdiff_t": "int64",
    r"uint16_t|unsigned short|ushort": "uint16",
    r"int16_t|short": "int16",
    r"uint8_t|unsigned char|uchar[234]|void": "uint8",
    r"int8_t|char": "int8",
    r"uint32_t|unsigned|uint[234]?": "uint32",
    r"int32_t|int[234]?": "int32",
}
# The head of a loop or a branch, with up to two levels of brackets in it.
_CONTROL = re.compile(r"\b(?:for|if|while)\s*\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)")
_NUMBER = r"(?:(?:unsigned|int|long|size_t|uint|u?int\d+_t|float|double)\s*)+"


class Launch(NamedTuple):
    """Holds the parts of `kernel<template><<<configuration>>>(arguments)`."""

    template: list[str]
    configuration: list[str]
    arguments: list[str]
    before: str  # the text of its function, up to the launch


def aliases(code: str) -> dict[str, str]:
    """Returns the first meaning of each typedef, `using` and plain macro."""
    pairs = [
        (name, meaning)
        for meaning, name in re.findall(r"\btypedef\s+([^;{}(]+?)\s*\b(\w+)\s*;", code)
    ]
    pairs += re.findall(r"\busing\s+(\w+)\s*=\s*([^;]+);", code)
    pairs += re.findall(r"(?m)^[ \t]*#[ \t]*define[ \t]+(\w+)[ \t]+(\S.*)", code)
    return {name: meaning.strip() for name, meaning in reversed(pairs)}


def resolved(c_type: str, meanings: dict[str, str]) -> str:
    for _ in range(4):  # an alias may name another
        c_type = re.sub(r"\w+", lambda word: meanings.get(word[0], word[0]), c_type)[:1000]
    return c_type


def dtype_of(c_type: str) -> str | None:
    found = (dtype for words, dtype in _DTYPES.items() if re.search(rf"\b({words})\b", c_type))
    return next(found, None)


def variables(code: str) -> dict[str, str]:
    """Returns the last value that the code gives each variable."""
    values = {}
    for statement in re.sub(r"(?m)^[ \t]*#.*", ";", code).split(";"):
        if sizes := re.search(r"\bdim3\s+(\w+\s*[({].*)", statement, re.DOTALL):
            for item in listed(sizes[1]):
                if found := re.fullmatch(r"(\w+) ?[({](.*)[)}]", item):
                    values[found[1]] = f"dim3({found[2]})"
            continue
        for item in listed(re.split(r"[{}](?=[^=]*=)", statement)[-1]):
            if found := re.fullmatch(r"[^(=]*?(?<![.>])\b(\w+) ?=(?!=) ?(.+)", item):
                values[found[1]] = re.sub(r"^\{(.*)\}$", r"dim3(\1)", found[2])
    return values


def as_python(expression: str, meanings: dict[str, str]) -> str:
    """Drops the casts and suffixes of a C expression, and works out each `sizeof`."""

    def size(found: re.Match[str]) -> str:
        c_type = resolved(found[1], meanings)
        dtype, lanes = (
            dtype_of(c_type),
            re.findall(r"(?:float|int|half|double)([234])\b(?!_)", c_type),
        )
        return str(DTYPES.parse(dtype).nbytes(int(lanes[0]) if lanes else 1)) if dtype else found[0]

    text = re.sub(r"sizeof\s*\(([^()]*)\)", size, expression)
    text = re.sub(rf"\(\s*{_NUMBER}\)|static_cast<[^<>]*>|\b{_NUMBER}(?=\()|\bstd::", "", text)
    return re.sub(r"\b(\d+)(?:\.0*f?|[uUlL]+)(?![\w.])", r"\1", " ".join(text.split()))


def launches(code: str, kernel: Function) -> list[Launch]:
    pattern = rf"\b{re.escape(kernel.name)}\s*(?:<([^;]*?)>\s*)?<<<([^;]*?)>>>\s*\("
    found = []
    for each in declarations(code):
        text = code[each.start : each.end]
        for match in re.finditer(pattern, text):
            parts = listed(match[1] or ""), listed(match[2]), listed(text[match.end() :])
            found.append(Launch(*parts, text[: match.start()]))
    return found


def role_of(name: str, body: str) -> str:
    """Guesses how a kernel uses a pointer that is not const."""
    word, reads, writes = rf"\b{re.escape(name)}\b", False, False
    body = _CONTROL.sub(r"\g<0>;", body.partition("{")[2])
    for statement in re.split(r"[;{}]", body):
        if re.search(rf"atomic\w+\s*\([^,]*{word}", statement):
            return "InOut"
        found = re.fullmatch(r"(?s)(.*?)(?<![=!<>])([-+*/|&^]?)=(?!=)(.*)", statement)
        target, operator, value = found.groups() if found else ("", "", statement)
        if re.search(r"\*\s*(const\s+|__restrict__\s+)*\w+\s*$", target) and re.search(
            r"\w\s*\*", target
        ):
            if re.search(word, value) and "const" not in target:
                return "Out"  # it goes on under another name
        elif re.search(word, re.sub(r"\[.*\]", "[]", target)) and re.search(r"[\[*]", target):
            reads, writes = reads or bool(operator), True
        reads = reads or bool(re.search(rf"{word}\s*\[", value))
    if reads:
        return "InOut" if writes else "In"
    return "Out"
