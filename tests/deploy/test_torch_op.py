"""`Tuned` as a PyTorch operator."""

import copy
import pickle
import subprocess
import sys
from functools import cache

import pytest
from paths import EXAMPLES

import ckprof
from ckprof import CkprofError, UsageError
from ckprof.backends.cuda.driver import why_no_gpu

torch = pytest.importorskip("torch", reason="needs the torch extra")
F = torch.nn.functional

DEVICE = "cpu" if why_no_gpu() else "cuda"
QUICK = {"backend": "emulator" if why_no_gpu() else "cuda", "sample": 1, "edge_draws": False}
AXPY = str(EXAMPLES / "axpy.py")
SIMT = {"dtype": "fp32", "instance": "simt_32x32*"}


@cache
def tuned(op, **flags):
    return ckprof.autotune(op, **QUICK, **flags)


def linear():
    return tuned(
        "gemm", m=(4, 64), n=16, k=8, layout="NT", bias=True, activation="gelu-erf", **SIMT
    )


def linear_in_torch(x, weight, bias):
    return F.gelu(F.linear(x, weight, bias))


def draw(*shapes, dtype=torch.float32, grad=False):
    torch.manual_seed(0)
    return [torch.randn(s, dtype=dtype, device=DEVICE, requires_grad=grad) for s in shapes]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def test_batch_axes_and_padded_rows():
    wide, weight, bias = draw((2, 3, 16), (16, 8), 16)
    for x in wide[..., :8].contiguous(), wide[..., :8], wide[:, :1, :8]:
        torch.testing.assert_close(linear()(x, weight, bias), linear_in_torch(x, weight, bias))
    with pytest.raises(UsageError, match="do not step evenly"):
        linear()(wide[:, :2, :8], weight, bias)


def test_a_slice_of_columns():
    x = torch.arange(32.0, device=DEVICE).view(2, 16)[:, :8]
    y = tuned("gemm", m=2, n=4, k=8, **SIMT)(x, torch.ones(8, 4, device=DEVICE))
    assert y.tolist() == [[28] * 4, [156] * 4]


def operators_called(function, *arguments):
    calls = []

    class Spy(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "ckprof":
                calls.append((operator, args))
            return operator(*args, **kwargs or {})

    with Spy():
        function(*arguments)
    return calls


def test_opcheck():
    calls = operators_called(linear(), *draw((2, 3, 8), (16, 8), 16, grad=True))
    calls += operators_called(tuned(AXPY, n=(64, 256)), *draw(64, 64))
    assert [operator.__name__ for operator, _ in calls] == ["call.default", "call_.default"]
    for operator, arguments in calls:
        torch.library.opcheck(operator, arguments)


def test_one_dynamic_graph_serves_each_size_with_its_own_winner(monkeypatch):
    records = [
        ckprof.profile("gemm", m=m, n=16, k=8, dtype="fp32", instance=name, **QUICK)
        for m, name in [(8, "simt_32x32*"), (2048, "simt_64x64*")]
    ]
    product = ckprof.autotune("gemm", dtype="fp32", results=records, backend=QUICK["backend"])
    chosen, find = [], product._dispatch.find
    monkeypatch.setattr(product._dispatch, "find", lambda *x: chosen.append(find(*x)) or chosen[-1])
    compiled = torch.compile(
        lambda *x: product(*x) + 1, backend="aot_eager", fullgraph=True, dynamic=True
    )
    for m in 9, 2048:  # Dynamo would take an m of 8 to be k
        x, weight = draw((m, 8), (8, 16))
        with torch._dynamo.config.patch(error_on_recompile=m != 9):
            torch.testing.assert_close(compiled(x, weight), x @ weight + 1)
    assert chosen[0][0].instance != chosen[1][0].instance


def test_a_users_kernel_that_updates_in_place_compiles():
    axpy = tuned(AXPY, n=(64, 256))

    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def step(y, x):
        axpy(y, x)
        return y.sum()

    for n in 64, 100:
        y, x = draw(n, n)
        expected = y + 2 * x
        torch.testing.assert_close([step(y, x), y], [expected.sum(), expected])


def gated_case():
    shapes = (2, 3, 16), (24, 16), (24, 16)
    function = tuned("gemm-gated", m=6, n=24, k=16, dtype="fp16")
    return function, lambda x, g, u: F.silu(x @ g.T) * (x @ u.T), shapes, torch.float16


def norm_case():
    function = tuned("layernorm", m=6, n=16, dtype="fp32", epsilon=1e-5)

    def in_torch(x, residual, gamma, beta):
        return F.layer_norm(x + residual, [16], gamma, beta)

    return function, in_torch, [(2, 3, 16), (2, 3, 16), 16, 16], torch.float32


def gelu_case():
    function = tuned("gelu", shape="6x16", dtype="fp32")
    return function, lambda x: F.gelu(x, approximate="tanh"), [(6, 16)], torch.float32


def linear_case():
    return linear(), linear_in_torch, [(2, 3, 8), (16, 8), 16], torch.float32


@pytest.mark.parametrize("case", [linear_case, gated_case, norm_case, gelu_case])
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_are_pytorchs(case, compiled):
    ours, theirs, shapes, dtype = case()
    if compiled:
        ours = torch.compile(ours, backend="aot_eager", fullgraph=True)
    inputs = draw(*shapes, dtype=dtype, grad=True)
    weights = torch.randn_like(theirs(*inputs))
    found, expected = (torch.autograd.grad(f(*inputs), inputs, weights) for f in (ours, theirs))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_any_other_op_raises_when_a_gradient_is_asked(compiled):
    transpose = tuned("transpose", shape="4x8", perm="1,0", dtype="fp32")
    function = (
        torch.compile(transpose, backend="aot_eager", fullgraph=True) if compiled else transpose
    )
    (x,) = draw((4, 8), grad=True)
    y = function(x)
    assert torch.equal(y, x.T)
    with pytest.raises(CkprofError, match="a tuned transpose has no gradient"):
        y.sum().backward()


def test_forward_mode_raises():
    x, weight, bias = draw((3, 8), (16, 8), 16)
    with pytest.raises(CkprofError, match="no forward-mode gradient"):
        torch.func.jvp(lambda x: linear()(x, weight, bias), (x,), (x,))


def test_autograd_notices_a_saved_tensor_that_a_kernel_overwrote():
    (weight,), (y, x) = draw(64, grad=True), draw(64, 64)
    loss = (weight * y).sum()
    tuned(AXPY, n=(64, 256))(y, x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_it_pickles_as_its_winners(tmp_path, monkeypatch):
    inputs = draw((5, 8), (16, 8), 16)
    stored = linear(), tuned(AXPY, n=(64, 256)), inputs, linear()(*inputs)
    (tmp_path / "model").write_bytes(pickle.dumps(stored))
    program = (
        "import pickle, torch; linear, axpy, inputs, y = pickle.load(open('model', 'rb'));"
        "assert torch.equal(linear(*inputs), y); print(linear.winners, axpy.winners)"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == f"{stored[0].winners} {stored[1].winners}\n", done.stderr
    assert copy.deepcopy(linear()).winners == linear().winners


def test_quantize_feeds_a_scaled_product_at_any_count():
    quantize = tuned("quantize", m=(4, 16), k=256, scale="block")
    sizes = {"m": (4, 16), "n": 16, "k": 256}
    product = tuned("gemm", **sizes, dtype="e4m3", layout="NT", scale="block", instance="simt*")
    b, scale_b = torch.ones(16, 256, device=DEVICE), torch.tensor([[1.0, 2.0]], device=DEVICE)

    def layer(x):
        a, scale_a = quantize(x)
        return product(a, b.to(a.dtype), scale_a, scale_b)

    for m in 3, 7:
        rows = torch.arange(m, dtype=torch.bfloat16, device=DEVICE)[:, None]
        assert layer(rows.repeat(1, 256))[:, 0].tolist() == [384 * row for row in range(m)]


def test_a_sparse_weight_is_compressed_again_only_when_its_version_moves():
    spmm = tuned("spmm", m=64, n=(16, 32), k=64, instance="mma*")
    weight = torch.tensor([1, 0, 2, 0], dtype=torch.float16, device=DEVICE).repeat(64, 16)
    layer = spmm.bind(a=weight)
    weight.data.mul_(2)  # which moves no counter, and which a call would see if it compressed again
    for expected, n in (48, 16), (192, 32), (384, 32):
        assert (layer(torch.ones(64, n, dtype=torch.float16, device=DEVICE)) == expected).all()
        weight.mul_(2)
    with pytest.raises(UsageError, match="bind takes some of a, b"):
        spmm.bind(d=weight)


@pytest.mark.gpu
def test_inductors_cuda_graphs():
    function = linear()
    compiled = torch.compile(lambda *x: function(*x) * 2, mode="reduce-overhead", fullgraph=True)
    x, weight, bias = draw((2, 3, 8), (16, 8), 16)
    for step in range(5):  # warm-up, recording, and replays
        expected = 2 * linear_in_torch(x + step, weight, bias)
        torch.testing.assert_close(compiled(x + step, weight, bias), expected)
