import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from planted import wide_transpose

from ckprof import ops
from ckprof.core.errors import UsageError
from ckprof.core.target import Target
from ckprof.profiler.selection import survey
from ckprof.sweep.cases import read_sweeps

TRANSPOSE = ops.find("transpose")


@st.composite
def transposes(draw, most, extents=(1, 2, 3, 5, 16, 25, 40, 67, 136, 259)):
    shape = []
    for _ in range(draw(st.integers(1, 8))):
        room = most // math.prod(shape)
        shape.append(draw(st.sampled_from([extent for extent in extents if extent <= room])))
    return {"shape": draw(st.permutations(shape)), "perm": draw(st.permutations(range(len(shape))))}


def families(record):
    assert not record.failures, record.failures
    return {result.params["family"] for result in record.tested}


@settings(max_examples=20)
@given(transposes(40_000))
def test_every_instance_on_any_shape_and_permutation(profile, flags):
    assert "general" in families(profile(TRANSPOSE, dtype="int16", **flags))


@pytest.mark.parametrize("dtype", ["int8", "fp32", "fp64", "complex128"])
@pytest.mark.parametrize(
    ("shape", "perm", "family"),
    [("2x131x67", "0,2,1", "tiles"), ("2x3x528", "0,2,1", "packed"), ("5x7x48", "1,0,2", "rows")],
)
def test_every_size_of_element(profile, dtype, shape, perm, family):
    record = profile(
        TRANSPOSE, shape=shape, perm=perm, dtype=dtype, where=f"family={family}", sample=1
    )
    assert families(record) == {family}


@pytest.mark.parametrize("shape", ["8388609x2", "2x8388609"])
def test_a_long_thin_matrix_needs_no_tall_grid(profile, shape):
    problem = TRANSPOSE.problem.of(shape=shape)
    assert not [
        e.reason
        for e in survey(TRANSPOSE, problem, Target.of("sm_80"))
        if "grid" in (e.reason or "")
    ]
    assert families(profile(TRANSPOSE, shape=shape, sample=3)) == {"tiles", "packed", "general"}


def test_subnormals_and_nans_keep_their_bits(compute):
    bits = np.resize(np.uint32([1, 0x7F800001, 0x80000000]), (33, 5))
    y = compute(TRANSPOSE, {"x": bits.view(np.float32)}, shape="33x5", dtype="fp32", sample=3)["y"]
    assert np.array_equal(y.view(np.uint32), bits.T)


@pytest.mark.parametrize("dtype", ["e4m3", "e5m2"])
def test_fp8_comes_back_unchanged(compute, dtype):
    flags = {"shape": "16x16", "dtype": dtype, "instance": "general_u4_output"}
    first = compute(TRANSPOSE, {}, **flags)
    np.testing.assert_array_equal(compute(TRANSPOSE, {"x": first["y"]}, **flags)["y"], first["x"])


@given(transposes(5000))
def test_the_simplest_form_moves_the_same_elements(flags):
    p = TRANSPOSE.problem.of(**flags).simplest
    x = np.arange(p.count)
    moved = x.reshape(flags["shape"]).transpose(flags["perm"]).ravel()
    assert np.array_equal(x.reshape(p.shape).transpose(p.perm).ravel(), moved)
    assert all(a + 1 != b for a, b in zip(p.perm, p.perm[1:], strict=False))


@given(transposes(10**9, extents=(1, 2, 3, 15, 28, 96, 355, 2144, 8191)))
def test_a_reduced_shape_keeps_its_instances(flags):
    problem = TRANSPOSE.problem.of(**flags)
    whole, small = (
        [e.position for e in survey(TRANSPOSE, p, Target.of("sm_90a"))]
        for p in (problem, problem.reduced())
    )
    assert whole == small and math.prod(problem.reduced().shape) < 2**21


def test_the_simplest_form_is_shown(ckprof):
    out = ckprof("list transpose --shape 256,64,56,56 --perm 0,2,3,1").out
    assert "simplified to 256x64x3136 by 0,2,1" in out


def test_a_list_of_lists_is_an_axis(sweep):
    text = (
        "defaults: {op: transpose}\ncases: [{shape: [2, 3]}, {shape: [[4, 5], 6x7], perm: [-1, 0]}]"
    )
    labels = [task.problem.label for task in read_sweeps([sweep(text)], {})]
    assert labels == ["2x3/1,0 fp16", "4x5/1,0 fp16", "6x7/1,0 fp16"]


@pytest.mark.parametrize(
    ("shape", "perm", "cause"),
    [
        ("2,3,4", "0,1,1", "axis 1 twice"),
        ("2,3,4", "0,1,3", "axis 3, but 2x3x4 has axes 0..2"),
        ("2,3,4", "2,0", "leaves out axis 1"),
        ("2,-3", None, "axis 1: '-3' is outside"),
        ("2,,4", None, "axis 1: expected a whole number"),
        ("1,024", None, "thousands separator"),
        ("2," * 9, None, "limit of 8 axes"),
    ],
)
def test_a_bad_shape_or_permutation_names_the_axis(shape, perm, cause):
    with pytest.raises(UsageError, match=cause):
        TRANSPOSE.problem.of(shape=shape, perm=perm)


def test_an_empty_tensor_passes(profile):
    assert "general" in families(profile(TRANSPOSE, shape="3x0x2"))


def test_indexes_of_64_bits(profile):
    """On a small shape here; test_huge.py goes past 2^32 elements on a GPU."""
    for shape, perm, family in ("3x67x5", "2,1,0", "tiles"), ("2x3x40", "0,2,1", "packed"):
        assert family in families(profile(wide_transpose(), shape=shape, perm=perm, sample=3))
