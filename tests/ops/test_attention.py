"""Attention over whole sequences, and against a paged cache."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ckprof as api
from ckprof import UsageError, ops
from ckprof.core.target import Target
from ckprof.ops.attention.reference import plant_keys
from ckprof.profiler.selection import survey

MMA, WGMMA, DECODE = "mma_64x32_w16", "wgmma_128x48_q2", "mma_k16_s3_w4"
ONE = {"batch": 1, "heads": 1, "head_dim": 8, "dtype": "fp16"}
EMULATED = {"backend": "emulator", "edge_draws": False}


def passes(record):
    assert record.tested and not record.failures, record.failures


def column(*values):
    """One head for each value, which all its elements hold."""
    return np.float16(values)[None, :, None, None].repeat(8, -1)


def plainly(q, k, v):
    """Causal attention with as many keys as queries."""
    k, v = (x.astype(float).repeat(q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = np.einsum("...ihd,...jhd->...hij", q, k) / q.shape[-1] ** 0.5
    weights = np.tril(np.exp(scores))
    return np.einsum("...hij,...jhd->...ihd", weights / weights.sum(-1, keepdims=True), v)


@pytest.fixture(params=[MMA, WGMMA])
def attend(request, compute, profilers):
    if request.param == WGMMA and not profilers("auto").machine.target.wgmma:
        pytest.skip("wgmma needs Hopper")

    def run(q, k, v, **flags):
        sizes = {"seq": len(q), "kv_seq": len(k), "causal": True, "instance": request.param}
        inputs = {"q": column(*q), "k": column(*k), "v": column(*v)}
        return compute("attention", inputs, **ONE, **sizes, **flags)["o"][0, :, 0, 0].tolist()

    return run


def test_the_mask_is_aligned_to_the_last_key(attend):
    assert attend([0, 0], [1] * 5, [1, 2, 3, 4, 5]) == [2.5, 3]


def test_a_query_that_sees_no_key_gives_zeros(attend):
    assert attend([0] * 4, [1, 1], [2, 4]) == [0, 0, 2, 3]


@pytest.mark.parametrize("size", [3750, 60000], ids=["30,000", "past what fp32 can count"])
def test_huge_scores_stay_finite(attend, size):
    keys = [-size] * 60 + [size, -size, size]
    assert attend([-1, 1], keys, [1] * 60 + [4, 1, 8], scale=size / 3750) == [1, 6]


def test_a_window_may_mask_a_querys_first_block_wholly(attend):
    assert attend([0] * 64, [1] * 64, range(64), window=2)[1:] == [x + 0.5 for x in range(63)]


@pytest.mark.parametrize(
    "flags",
    [
        {"head_dim": 72},
        {"head_dim": 32, "causal": True, "window": 70, "softcap": 2, "dtype": "fp16"},
        {"head_dim": 64, "causal": True, "ragged": True},
    ],
    ids=["plain", "window and cap", "ragged"],
)
def test_any_lengths(profile, flags):
    @settings(max_examples=4)
    @given(st.integers(1, 3), st.integers(1, 150), st.integers(0, 150))
    def check(batch, seq, kv_seq):
        sizes = {"batch": batch, "seq": seq, "kv_seq": None if "ragged" in flags else kv_seq}
        passes(profile("attention", heads=2, kv_heads=1, **sizes, **flags, instance=[MMA, WGMMA]))

    check()


@pytest.mark.parametrize(
    ("head_dim", "instance"),
    [
        (64, "wgmma_192x112_q3"),
        (64, "wgmma_256x64_q2"),
        (256, "wgmma_128x80_q1"),
        (128, "mma_128x64_w32"),
    ],
)
def test_ways_to_tile(profile, head_dim, instance):
    sizes = {"batch": 1, "heads": 6, "kv_heads": 1, "seq": 70, "kv_seq": 200, "head_dim": head_dim}
    record = profile("attention", **sizes, causal=True, instance=instance, edge_draws=head_dim < 99)
    assert not record.failures and (record.tested or "wgmma needs" in record.instances[0].reason)


def test_ragged_sequences_may_be_empty_and_do_not_see_their_neighbours(profile, npy):
    v = np.random.default_rng(0).normal(size=(80, 2, 64))
    v[5:7] = v[75:] = np.nan
    flags = {"batch": 5, "heads": 2, "head_dim": 64, "tokens": 80, "ragged": True, "causal": True}
    load = npy(v=v, offsets=np.int32([0, 0, 5, 7, 7, 75]))
    passes(profile("attention", **flags, load=load, instance=[MMA, WGMMA]))


def test_strides_of_a_fused_tensor_and_of_transposed_ones(profile):
    flags = {"batch": 2, "heads": 2, "kv_heads": 1, "seq": 50, "head_dim": 72}
    fused, transposed = (50 * 288, 288, 72), (8000, 80, 4000)
    strides = {"q_strides": transposed, "k_strides": fused, "o_strides": transposed}
    passes(profile("attention", **flags, **strides, instance=[MMA, WGMMA]))


@pytest.mark.parametrize("instance", [MMA, WGMMA])
def test_a_tuned_function_takes_any_length_and_views_without_a_copy(instance):
    flags = {"batch": 2, "heads": 2, "kv_heads": 1, "head_dim": 8, "dtype": "fp16", "causal": True}
    tuned = api.autotune("attention", seq=[16, 40], instance=instance, **flags, **EMULATED)
    for seq in 1, 7, 70:
        qkv = np.random.default_rng(seq).normal(size=(2, seq, 4, 8)).astype(np.float16)
        q, k, v = np.split(qkv, [2, 3], axis=2)
        transposed = np.ascontiguousarray(q.swapaxes(1, 2)).swapaxes(1, 2)
        for o in tuned(q, k, v), tuned(transposed, k.copy(), v):
            assert np.allclose(o, plainly(q, k, v), atol=4e-3)


def test_the_reference_is_pytorchs_attention(profile, tmp_path):
    torch = pytest.importorskip("torch", reason="needs the torch extra")
    from ckprof.ops.attention.baselines import formula

    flags = {"batch": 2, "heads": 4, "kv_heads": 2, "seq": 20, "causal": True, "scale": 0.3}
    flags |= {"head_dim": 8, "dtype": "fp16"}
    passes(profile("attention", **flags, instance=MMA, save=str(tmp_path)))
    inputs = {name: torch.tensor(np.load(tmp_path / f"{name}.npy")).double() for name in "qkv"}
    theirs = formula(ops.built_in("attention").problem.of(**flags), torch, inputs)["o"]
    assert np.allclose(theirs, np.load(tmp_path / "o.expected.npy"), atol=1e-6)


@given(st.integers(0, 30), st.integers(0, 30), st.none() | st.integers(1, 40))
def test_flops_count_the_pairs_that_the_mask_keeps(seq, kv_seq, window):
    flags = {"seq": seq, "kv_seq": kv_seq, "window": window, "causal": True}
    gaps = np.subtract.outer(np.arange(seq) + kv_seq - seq, np.arange(kv_seq))
    pairs = ((gaps >= 0) & (gaps < (window or 99))).sum()
    assert ops.built_in("attention").problem.of(**ONE, **flags).flops == 4 * 8 * pairs


def test_planted_keys_give_every_block_of_a_long_row_some_weight():
    q, k = np.ones((1, 4, 64)), np.ones((32000, 1, 64))
    plant_keys(ops.built_in("attention-decode").problem.of(head_dim=64), q, k)
    weights = np.exp(q[0] @ k[:, 0].T / 8)
    shares = (weights / weights.sum(1, keepdims=True)).reshape(4, -1, 16).sum(-1).max(0)
    assert shares.min() > 0.99 * 4 / 2000


@pytest.mark.parametrize(
    "flags",
    [
        {"heads": 28, "kv_heads": 4, "head_dim": 32, "lengths": "skewed"},
        {"heads": 20, "kv_heads": 1, "head_dim": 200, "window": 50, "softcap": 2, "dtype": "fp16"},
    ],
    ids=["28 heads on 4", "window and cap"],
)
def test_decoding_at_any_lengths(profile, flags):
    @settings(max_examples=3)
    @given(st.integers(1, 3), st.integers(1, 200), st.sampled_from([1, 7, 16, 256]))
    def check(batch, kv_seq, page_size):
        sizes = {"batch": batch, "kv_seq": kv_seq, "page_size": page_size}
        passes(profile("attention-decode", **sizes, **flags, instance="mma_k16_s2_w2"))

    check()


def test_decoding_reads_nothing_past_a_length_and_shares_a_long_sequence(compute):
    lengths = np.int32([10] * 20 + [0, 3000] + [10] * 14)
    flags = {**ONE, "batch": 36, "kv_heads": 1, "kv_seq": 3000, "pages": 250, "instance": DECODE}
    saved = compute("attention-decode", {"lengths": lengths}, **flags)
    assert np.isnan(saved["k"]).any() and (saved["page_table"][0, 1:] == -1).all()
    assert np.isfinite(saved["o"]).all() and not saved["o"][20].any()
    op = ops.built_in("attention-decode")
    problem = op.problem.of(batch=1, heads=1, kv_heads=1, kv_seq=100_000)
    assert op.instance(DECODE).planned(problem, Target.of("sm_90a")).launches[0].grid[0] >= 132


def test_one_tuned_function_decodes_any_batch_from_one_cache():
    flags = {**ONE, "batch": [1, 4], "kv_heads": 1, "kv_seq": 8, "page_size": 4, "pages": 3}
    tuned = api.autotune("attention-decode", **flags, instance=DECODE, **EMULATED)
    v = np.arange(12, dtype=np.float16).repeat(8).reshape(3, 4, 1, 8)
    table, lengths = np.int32([[2, 0], [1, -1], [-1, -1]]), np.int32([5, 2, 0])
    o = tuned(np.zeros((3, 1, 8), np.float16), 0 * v, v, table, lengths)
    assert o[:, 0, 0].tolist() == np.float16([(8 + 9 + 10 + 11 + 0) / 5, 4.5, 0]).tolist()


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90a", "sm_120"])
@pytest.mark.parametrize("name", ["attention", "attention-decode"])
def test_every_head_size_has_an_instance(arch, name):
    op = ops.built_in(name)
    for head_dim in range(8, 257, 8):
        entries = survey(op, op.problem.of(head_dim=head_dim), Target.of(arch))
        assert not all(entry.reason for entry in entries), head_dim


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"heads": 6, "kv_heads": 4}, "no multiple of --kv-heads"),
        ({"head_dim": 100}, "no multiple of 8"),
        ({"window": 9}, "needs --causal"),
        ({"ragged": True, "kv_seq": 9}, "takes no --kv-seq"),
        ({"tokens": 9}, "is for --ragged"),
        ({"k_strides": "800,80,4"}, "multiples of 8"),
        ({"o_strides": "800,80,8"}, "overlap"),
    ],
)
def test_what_is_no_attention_is_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        ops.built_in("attention").problem.of(**flags)


@pytest.mark.parametrize(
    ("op", "flags", "loaded", "message"),
    [
        ("attention", {"ragged": True, "tokens": 9}, {"offsets": [0, 10]}, "must rise"),
        ("attention-decode", {"kv_heads": 1, "kv_seq": 9}, {"lengths": [17]}, "from 0 to 16"),
        ("attention-decode", {"kv_heads": 1, "kv_seq": 9}, {"page_table": [[-1]]}, "name pages"),
    ],
)
def test_indices_outside_the_tensors_are_refused(profile, npy, op, flags, loaded, message):
    with pytest.raises(UsageError, match=message):
        profile(
            op, **ONE, **flags, sample=1, load=npy(**{k: np.int32(x) for k, x in loaded.items()})
        )
