"""Describes 4-bit weights as checkpoints store them. `checkpoint.cuh` is its twin on the device."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ckprof.core.dtypes import Array, DType
from ckprof.core.plan import Argument, Pointer, ceil_div
from ckprof.core.tensor import Content, Tensor

COMPRESSED_TENSORS, AWQ, GPTQ, MXFP4 = "compressed-tensors", "awq", "gptq", "mxfp4"
INT4PACK, INT4PACK_TERMS = "int4pack", 128  # PyTorch's, and what it packs at a time of each row
MXFP4_GROUP = 32
WORD = 8  # nibbles in an int32

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # that hold a word's columns 0 to 7


class _Part(NamedTuple):
    """Describes one tensor. Its axes are n and then k, or the reverse in AWQ and GPTQ."""

    tensor: Tensor
    packs: str | None  # the axis along which an element holds several nibbles


@dataclass(frozen=True)
class Checkpoint:
    """Describes one n x k matrix of weights, or one for each of the `experts`."""

    name: str  # of its values, such as b or b_gate
    packing: str
    dtype: DType  # of the activations
    n: int
    k: int
    group_size: int  # of the values along k that share a scale; 0 is all of them
    has_zeros: bool
    act_order: bool
    experts: tuple[int, ...] = ()

    @property
    def scale_groups(self) -> int:
        return self.k // self.group_size if self.group_size else 1

    @property
    def _n_axis(self) -> int:
        return -1 if self.packing in (AWQ, GPTQ) else -2

    @cached_property
    def _parts(self) -> dict[str, _Part]:
        def part(prefix: str, dtype: DType, along_k: int, packs: str | None = None) -> _Part:
            n = ceil_div(self.n, WORD) if packs == "n" else self.n
            k = ceil_div(along_k, dtype.bits // 4) if packs == "k" else along_k
            shape = *self.experts, *((k, n) if self._n_axis == -1 else (n, k))
            content = Content.BITS if dtype.is_integer else Content.DATA
            return _Part(Tensor(prefix + self.name, dtype, shape, content=content), packs)

        if self.packing == INT4PACK:
            shape = self.n // WORD, self.k // INT4PACK_TERMS, 32, 4
            values = Tensor(self.name, DType.INT32, shape, content=Content.BITS)
            scales = Tensor(f"scale_{self.name}", self.dtype, (self.scale_groups, self.n, 2))
            return {"values": _Part(values, "n"), "scales": _Part(scales, None)}
        word, scale = (DType.UINT8,) * 2 if self.packing == MXFP4 else (DType.INT32, self.dtype)
        parts = {
            "values": part("", word, self.k, "n" if self.packing == AWQ else "k"),
            "scales": part("scale_", scale, self.scale_groups),
        }
        if self.has_zeros:
            parts["zeros"] = part("zero_", word, self.scale_groups, "n")
        return parts

    @property
    def g_idx(self) -> Tensor | None:
        name = "g_idx" + self.name.removeprefix("b")
        return Tensor(name, DType.INT32, (*self.experts, self.k)) if self.act_order else None

    @property
    def tensors(self) -> list[Tensor]:
        return [*(part.tensor for part in self._parts.values()), *filter(None, [self.g_idx])]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def constants(self) -> dict[str, object]:
        return {"packing": self.packing.upper().replace("-", "_"), "input": self.dtype.cuda}

    def argument(self, expert: int = 0) -> Argument:
        """Returns the struct `Checkpoint`, with that expert as its first."""

        def pointer(tensor: Tensor | None) -> Pointer:
            if not tensor:
                return Pointer(None)
            return Pointer(tensor.name, expert and expert * tensor.nbytes // self.experts[0])

        values, scales, *zeros = (part.tensor for part in self._parts.values())
        pointers = map(pointer, (values, scales, zeros[0] if zeros else None, self.g_idx))
        return *pointers, self.n, self.k, self.group_size or self.k, self.scale_groups

    def rows(self, inputs: Mapping[str, Array], first: int, end: int) -> dict[str, Array]:
        """Returns the tensors of those rows of the weights. `first` is a multiple of 8."""
        found = {}
        for tensor, packs in self._parts.values():
            each, values = WORD if packs == "n" else 1, inputs[tensor.name]
            lines = slice(first // each, ceil_div(end, each))
            is_first = self.packing == INT4PACK and packs
            found[tensor.name] = (
                values[lines]
                if is_first
                else values.take(range(values.shape[self._n_axis])[lines], self._n_axis)
            )
        return found

    def unpacked(self, inputs: Mapping[str, Any], library: Any) -> tuple[Any, Any, Any]:
        """Returns one expert's values, zero points and scales, each with n as its first axis.

        The `library` is NumPy or PyTorch. The first two are int8, with an element for each nibble.
        """

        def of(name: str) -> Any:
            tensor, packs = self._parts[name]
            x = inputs[tensor.name].mT if self._n_axis == -1 else inputs[tensor.name]
            if not packs:
                return x
            nibbles = _nibbles(x.mT if packs == "n" else x, library, is_awq=self.packing == AWQ)
            return nibbles.mT if packs == "n" else nibbles

        n = len(scales := of("scales"))
        if self.has_zeros:
            zeros = of("zeros")[:n] + (1 if self.packing == GPTQ else 0)
        else:
            zeros = library.full_like(scales, 0 if self.packing == MXFP4 else 8, dtype=library.int8)
        return of("values")[:n, : self.k], zeros, scales

    def dequantized(self, inputs: Mapping[str, Any], library: Any, dtype: Any) -> Any:
        """Returns one expert's n x k weights, in a type of that library."""
        if self.packing == INT4PACK:
            return self._from_int4pack(inputs, library, dtype)
        values, zeros, scales = self.unpacked(inputs, library)
        if scales.dtype != dtype:
            scales = library.asarray(scales, dtype=dtype)
        if self.packing == MXFP4:
            values, scales = _doubled_e2m1(values), 2 ** (scales - 128)
        if self.g_idx:
            group_of_each = inputs[self.g_idx.name]
            return (values - zeros[:, group_of_each]) * scales[:, group_of_each]
        in_groups = values.reshape(*scales.shape, self.group_size or self.k)
        return ((in_groups - zeros[..., None]) * scales[..., None]).reshape(values.shape)

    def _from_int4pack(self, inputs: Mapping[str, Any], library: Any, dtype: Any) -> Any:
        words, pairs = (inputs[part.tensor.name] for part in self._parts.values())
        nibbles = _nibbles(words.reshape(len(words), -1), library, is_awq=False)
        # By eight rows and 128 terms: the row, the lane, the word, which of two terms, which eight.
        nibbles = nibbles.reshape(len(words), -1, 8, 4, 4, 2, 4)
        values = library.einsum("atrlwsj->artwjls", nibbles).reshape(
            pairs.shape[1], -1, self.group_size
        )
        scales, offsets = (library.asarray(pairs[..., i].T, dtype=dtype)[..., None] for i in (0, 1))
        return ((values - 8) * scales + offsets).reshape(len(values), -1)


def _nibbles(words: Any, library: Any, *, is_awq: bool) -> Any:
    """Returns the nibbles along the last axis, as int8."""
    rows = words.shape[0]
    pairs = words.ravel().view(library.uint8)
    nibbles = library.stack([pairs & 15, pairs >> 4], -1).view(library.int8)
    if is_awq:
        nibbles = nibbles.reshape(-1, WORD)[:, _AWQ_NIBBLES]
    return nibbles.reshape(rows, words.shape[1] * words.itemsize * 2)


def _doubled_e2m1(nibbles: Any) -> Any:
    """Returns twice the values, whose magnitudes are then 0, 1, 2, 3, 4, 6, 8 and 12."""
    code = nibbles & 7
    magnitude = code + (code - 4) * (code > 4) + (code - 5) * (code == 7)
    return magnitude * (1 - 2 * (nibbles >> 3))
