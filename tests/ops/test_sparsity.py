import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_spmm import two_of_four

ONE = "v16_t128_u2"
KERNELS = [
    ("prune", {}),
    ("prune", {"order": "col"}),
    ("prune", {"dtype": "int8"}),
    ("prune", {"algo": "tile"}),
    ("prune", {"algo": "tile", "order": "col", "dtype": "bf16"}),
    ("prune", {"check": True}),
    ("prune", {"check": True, "order": "col", "dtype": "int8"}),
    ("compress", {}),
    ("compress", {"order": "col", "dtype": "int8"}),
]


@pytest.mark.parametrize(("op", "dtype"), [("prune", "bf16"), ("compress", "e4m3")])
def test_every_instance_passes(profile, op, dtype):
    record = profile(op, m=37, k=1040, dtype=dtype)
    assert {result.status for result in record.instances} == {"ok"}, record.instances


@settings(max_examples=20)
@given(
    st.sampled_from(KERNELS),
    st.fixed_dictionaries(
        {
            "m": st.sampled_from(range(4, 80, 4)),
            "k": st.sampled_from(range(16, 100, 16)),
            "lda": st.sampled_from([None, 101, 112]),
            "batch_count": st.integers(1, 3),
            "stride_a": st.sampled_from([None, 11201]),
            "init": st.sampled_from(["normal", "rand_int", "ones"]),
        }
    ),
)
def test_any_shape_order_and_stride(profile, kernel, flags):
    record = profile(kernel[0], instance=ONE, **kernel[1], **flags)
    assert record.tested and not record.failures, record.failures


@pytest.mark.parametrize("order", ["row", "col"])
def test_a_strip_keeps_the_two_largest_and_ties_go_low(compute, order):
    a = np.array([[1, -4, 3, 2, 5, 5, 5, -5], [0, 0, 0, 7, 1, np.nan, -np.inf, 2]])
    kept = np.array([[0, -4, 3, 0, 5, 5, 0, 0], [0, 0, 0, 7, 0, np.nan, -np.inf, 0]])
    a, kept = (x if order == "row" else x.T for x in (a, kept))
    np.testing.assert_array_equal(
        compute("prune", {"a": a}, m=2, k=8, order=order, instance=ONE)["pruned"], kept
    )


def test_the_most_negative_int8_is_the_largest(compute):
    a = np.array([[127, 126, -128, 0] * 4])
    pruned = compute("prune", {"a": a}, m=1, k=16, dtype="int8", instance=ONE)["pruned"]
    assert pruned[0, :4].tolist() == [127, 0, -128, 0]


def test_a_tile_keeps_the_best_two_a_row_and_two_a_column(compute):
    saved = compute("prune", {}, m=4, k=8, algo="tile", instance=ONE)
    every = np.array(list(itertools.product([0, 1], repeat=16))).reshape(-1, 4, 4)
    legal = every[(every.sum(1) == 2).all(1) & (every.sum(2) == 2).all(1)]
    for block, pruned in zip(
        *(np.hsplit(saved[name].astype(float), 2) for name in ("a", "pruned")), strict=True
    ):
        assert np.array_equal(pruned, block * legal[(legal * abs(block)).sum((1, 2)).argmax()])


def test_compress_decompresses_to_its_input(compute):
    a = two_of_four(np.random.default_rng(0), 5, 48) * (np.arange(48) % 5 != 0)
    saved = compute("compress", {"a": a}, m=5, k=48, instance=ONE)
    places = (saved["metadata"][..., None] >> np.array([0, 2, 4, 6]) & 3).reshape(5, 12, 2)
    groups = np.zeros((5, 12, 4))
    np.put_along_axis(groups, places, saved["values"].reshape(5, 12, 2), -1)
    assert np.array_equal(groups.reshape(5, 48), a) and np.all(places[..., 0] < places[..., 1])


@pytest.mark.parametrize(("command", "refusal"), [("compress", 2), ("prune --check", 1)])
def test_a_matrix_that_is_not_2_4_is_named_by_its_first_bad_group(ckprof, npy, command, refusal):
    a = two_of_four(np.random.default_rng(0), 4, 16)
    line = f"{command} --m 4 --k 16 --instance {ONE} --no-baselines --no-time --load"
    good = ckprof(line, *npy(a=a))
    assert good.status == 0 and ("a is 2:4" in good.out) == ("check" in command)
    a[2, 4:8], a[3, :4] = [1, 2, 0, 3], 1
    bad = ckprof(line, *npy(a=a))
    assert bad.status == refusal
    assert "row 2, columns 4..7: [1, 2, 0, 3]" in " ".join((bad.out + bad.err).split())
