"""The checker earns its trust: a small fault in each op's real kernel must be caught.

Each case first passes unedited, so it is the fault that fails it.
"""

import pytest
from planted import mutated

GEMM = {"m": 72, "n": 136, "k": 200}
FP8 = {"m": 72, "n": 136, "k": 272, "dtype": "e4m3", "layout": "NT"}
INT4 = {"m": 40, "n": 136, "k": 384, "dtype": "bf16", "weights": "int4", "zero_point": True}
HEAD = {"batch": 1, "heads": 1, "kv_heads": 1, "head_dim": 64}
SIMT, WGMMA = "simt_32x32x16_t4x4", "wgmma_64x64_pingpong_c1x1_s8"
MMA, SPLIT = "mma_64x64_w32x32_k128_s4_v16", "wgmma_64x64_pingpong_k3_s8"
TILES, ROWS = "tiles_r128_w128_t256_input", "rows_t128_r1_v1"
SETUPS = {
    "gemm": ("gemm", MMA, GEMM),
    "split": ("gemm", SPLIT, GEMM),
    "stream-k": ("gemm", f"{WGMMA}_streamk", GEMM | {"m": 64, "k": 1600}),
    "fused": ("gemm-fastgelu", WGMMA, GEMM),
    "simt": ("gemm-fastgelu", SIMT, GEMM),
    "spmm": ("spmm", WGMMA, GEMM),
    "gated": ("gemm-gated", WGMMA, GEMM),
    "blocks": ("gemm", "wgmma_128x128_coop_c1x1_s6", {**FP8, "scale": "block"}),
    "rows": ("gemm", "wgmma_128x128_coop_c1x1_s6", {**FP8, "scale": "row"}),
    "grouped": ("grouped-gemm", WGMMA, {"groups": 3, **GEMM}),
    "int4": ("gemm", "wgmma_128x16_pingpong_c1x1_s3_w4", INT4),
    "int4 split": ("gemm", "mma_128x16_w32x16_k256_s3_v16_w4_split2", INT4),
    "mxfp4": ("gemm", "wgmma_128x16_pingpong_c1x1_s3_w4", GEMM | {"k": 160, "weights": "mxfp4"}),
    "attention": ("attention", "wgmma_128x48_q2", HEAD | {"seq": 130, "causal": True}),
    # So long a row is flat, and only the planted keys show what it has lost.
    "long row": ("attention", "mma_64x16_w16", HEAD | {"seq": 1, "kv_seq": 2000}),
    "decode": ("attention-decode", "mma_k16_s3_w4", HEAD | {"kv_seq": 2000}),
    "quantize": ("quantize", "l8_r2", {"m": 5, "k": 300, "scale": "block"}),
    "layernorm": ("layernorm", ROWS, {"m": 5, "n": 777}),
    "gelu": ("gelu", "v16_t128_u1", {"n": 1001}),
    "backward": ("gelu-backward", "v16_t128_u1", {"n": 1001}),
    "transpose": ("transpose", TILES, {"shape": (131, 67)}),
    "prune": ("prune", "v16_t128_u1", {"m": 12, "k": 208}),
    "compress": ("compress", "v16_t128_u1", {"m": 12, "k": 208}),
}
FAULTS = [
    ("gemm", "a dropped last step", "mma/mma.cu", "ceil_div(p.k, TILE_K)", "p.k / TILE_K"),
    ("gemm", "a wrong edge", "epilogue.cuh", "p.n - at.column)", "p.n - at.column - 1)"),
    ("split", "a dropped part", "cluster_split.cuh", "other = 0;", "other = 1;"),
    ("split", "a missing barrier", "cluster_split.cuh", "mbarrier_wait(barrier, 0);", ""),
    ("stream-k", "a dropped part", "stream_k.cuh", "other < parts", "other < parts - 1"),
    ("fused", "a missing bias", "epilogue.cuh", "* alpha_of(i), bias_of(i)", "* alpha_of(i), 0"),
    ("fused", "swapped indices", "store.cuh", "bias[i / 4][i % 2]", "bias[i / 4][1 - i % 2]"),
    ("simt", "a missing barrier", "simt.cu", "__syncthreads();", ""),
    ("spmm", "a dropped last step", "schedulers.cuh", "0, given.steps}", "0, given.steps - 1}"),
    ("spmm", "swapped indices", "wgmma/operands.cuh", "* 16, slice)", "* 16, 1 - slice)"),
    ("gated", "the gate and up swapped", "epilogue.cuh", "of(0)) * of(1)", "of(1)) * of(0)"),
    ("blocks", "a stale scale", "wgmma/operands.cuh", "column + step, 4", "column, 4"),
    ("rows", "a neighbour's scale", "store.cuh", "[eighth / 8][i % 2]", "[eighth / 8][0]"),
    ("grouped", "a store past its group", "store.cuh", "Rows::end(corner, ", "max(0, "),
    ("int4", "a neighbour's zero point", "slab.cuh", "0x5151 : 0x5050", "0x5050 : 0x5050"),
    ("int4", "a stale line of a", "pipeline.cuh", "A::LINES + i / WEIGHTS", "A::LINES"),
    ("int4 split", "a dropped part", "split_k.cuh", "part = 0; part <", "part = 1; part <"),
    ("mxfp4", "a stale scale", "slab.cuh", "byte = slice / 2 * 2 +", "byte ="),
    ("attention", "a mask off by one", "tiles.cuh", "row) + 1, tile.keys)", "row), tile.keys)"),
    ("attention", "a missing rescale", "attention/wgmma.cu", "softmax.rescale(outputs);", ""),
    ("attention", "a missing barrier", "attention/wgmma.cu", "shared.of_v.await_full(at_v);", ""),
    ("long row", "a dropped block", "attention/mma.cu", "warp.add", "if (block != 77) warp.add"),
    ("decode", "a dropped last key", "decode.cu", "min(length, first", "min(length - 1, first"),
    ("decode", "a dropped part", "join.cu", "other = 1;", "other = 2;"),
    ("quantize", "truncation", "quantize.cu", "bits + 0x7ffff", "bits"),
    ("layernorm", "an unbiased variance", "layernorm.cu", "/ p.n + p.eps", "/ (p.n - 1) + p.eps"),
    ("layernorm", "a missing beta", "layernorm.cu", "scale[i], shift[i]", "scale[i], 0"),
    ("layernorm", "a missing barrier", "layernorm.cu", "__syncthreads();", ""),
    ("gelu", "a wrong edge", "gelu.cu", "at < p.n", "at < p.n - 1"),
    ("gelu", "a factor 0.2% off", "gelu.cu", "0.5f * values", "0.501f * values"),
    ("backward", "swapped indices", "gelu.cu", "gradients[i] *", "gradients[N - 1 - i] *"),
    ("transpose", "a wrong edge", "tiles.cu", "j < p.row_count", "j <= p.row_count"),
    ("transpose", "a missing barrier", "tiles.cu", "__syncthreads();", ""),
    ("transpose", "swapped indices", "tiles.cu", "run.set(j, tile", "run.set(j ^ 1, tile"),
    ("prune", "a wrong edge", "patches.cu", "corner(i).row < p.rows", "corner(i).row < p.rows - 1"),
    ("compress", "swapped indices", "patches.cu", "<< index % 2 * 4", "<< (index + 1) % 2 * 4"),
]  # fmt: skip


@pytest.mark.parametrize(
    ("setup", "fault", "file", "old", "new"), FAULTS, ids=[f"{f[0]}: {f[1]}" for f in FAULTS]
)
def test_it_is_caught(profile, tmp_path, setup, fault, file, old, new):
    op, instance, flags = SETUPS[setup]
    # A GPU may run a race without a sign.
    flags = {**flags, "backend": "emulator" if "barrier" in fault else "auto"}
    sound = profile(op, instance=instance, **flags)
    if not sound.tested:
        pytest.skip("wgmma needs Hopper")
    faulty = profile(mutated(op, instance, tmp_path, file, old, new), **flags)
    assert not sound.failures
    assert faulty.instances[0].status in ("wrong", "crash"), faulty.instances[0].reason


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "flags", "vendor"),
    [
        ("gemm", GEMM, "cublaslt"),
        ("gemm-fastgelu", GEMM, "cublaslt"),
        ("gemm", FP8 | {"n": 256, "scale": "tensor"}, "cublaslt"),
        ("gemm", FP8 | {"n": 256, "scale": "row", "out_dtype": "bf16"}, "cublaslt"),
        ("gemm", FP8 | {"n": 256, "k": 384, "scale": "block", "out_dtype": "bf16"}, "cublaslt"),
        ("gemm-gated", GEMM, "unfused"),
        ("gemm", INT4, "cublaslt"),
        ("gemm", INT4 | {"baseline": "torch", "bias": True}, "torch"),
        ("gemm-gated", INT4, "unfused"),
        ("grouped-gemm", {"groups": 3, **GEMM, "baseline": "torch"}, "torch"),
        ("spmm", {"m": 128, "n": 128, "k": 256}, "cusparselt"),
        ("transpose", {"shape": (131, 67), "dtype": "fp32"}, "geam"),
        ("layernorm", {"m": 5, "n": 777, "baseline": "torch"}, "torch"),
        ("gelu", {"n": 1001, "baseline": "torch"}, "torch"),
        ("gelu-backward", {"n": 1001, "baseline": "torch"}, "torch"),
    ],
)
def test_the_vendors_kernels_pass(profile, op, flags, vendor):
    pytest.importorskip("torch" if vendor == "torch" else "nvmath")
    record = profile(op, sample=1, baselines=True, **flags)
    assert record.baseline(vendor).status == "ok", record.baseline(vendor).reason
