"""`check` leaves nothing that the result depends on at a trivial value, and refuses no twin."""

import textwrap

import pytest

import ckprof as api

torch = pytest.importorskip("torch", reason="needs the torch extra")

QUICK = {"time": False, "baselines": False, "edge_draws": False}
MODEL = """
import torch
from torch import nn
from torch.nn import functional as F

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        {init}

    def forward(self, x):
        {forward}

ModelNew = Model

def get_inputs():
    return [{inputs}]
{more}
"""
NORM = "self.norm = nn.LayerNorm(16)"
LAYERS = "self.a = nn.Linear(16, 16)", "self.b = nn.Linear(16, 16)"


@pytest.fixture
def check(tmp_path):
    """Takes the reference and then each candidate, as (init, forward). It gives the record."""

    def run(*models, inputs="torch.randn(16, 16)", more="", **flags):
        paths = [tmp_path / f"model{number}.py" for number in range(len(models))]
        for path, (init, forward) in zip(paths, models, strict=True):
            more = textwrap.dedent(more)
            path.write_text(MODEL.format(init=init, forward=forward, inputs=inputs, more=more))
        return api.check(paths[0], paths[1:], **QUICK | flags)

    return run


def verdicts(record):
    return " ".join("untested" if r.untested else r.status for r in record.instances)


def test_weights_that_start_all_equal_are_drawn(check):
    record = check(
        (NORM, "return self.norm(x)"),
        (NORM, "return F.layer_norm(x, [16]) * self.norm.weight + self.norm.bias"),
        (NORM, "return F.layer_norm(x, [16]) + self.norm.bias"),
        (NORM, "return F.layer_norm(x, [16]) * self.norm.weight"),
        ("", "return F.layer_norm(x, [16])"),
    )
    assert verdicts(record) == "ok wrong wrong wrong"


def test_running_statistics_are_drawn_and_a_copy_with_dropout_passes(check):
    init = "self.norm, self.drop = nn.BatchNorm1d(16), nn.Dropout()"
    copy = init, "return self.drop(self.norm(x))"
    ignoring = init, "return x / (1 + 1e-5) ** 0.5 * self.norm.weight + self.norm.bias"
    assert verdicts(check(copy, copy, ignoring)) == "ok wrong"


def test_weights_go_by_name_and_a_folded_candidate_is_not_wrong(check):
    forward, usual = "return self.b(self.a(x))", "; ".join(LAYERS)
    transposing = f"{usual}; self.t = self.a.weight.detach().t().contiguous()"
    renamed = "; ".join(reversed(LAYERS)).replace("self.a", "self.c").replace("self.b", "self.d")
    record = check(
        (usual, forward),
        ("; ".join(reversed(LAYERS)), forward),
        (transposing, "return self.b(x @ self.t.to(x) + self.a.bias)"),
        (renamed, "return self.d(self.c(x))"),
    )
    assert verdicts(record) == "ok ok wrong"
    assert "matched by name" in record.instances[2].reason


def test_a_candidate_that_cannot_take_drawn_weights_is_not_tested(check):
    folding = f"{NORM}; self.gain = nn.Parameter(2 * self.norm.weight.detach())"
    record = check(
        (NORM, "return 2 * self.norm(x)"),
        (folding, "return F.layer_norm(x, [16]) * self.gain + 2 * self.norm.bias"),
    )
    assert verdicts(record) == "untested" and "gain" in record.instances[0].reason


def test_a_mask_in_a_float_buffer_is_not_drawn(check):
    masked = "self.register_buffer('mask', torch.ones(16, 16).tril())", "return x * self.mask"
    assert verdicts(check(masked, ("", "return x.tril()"))) == "ok"


def test_every_call_starts_from_the_same_state(check):
    init, step = "self.h = torch.randn(16, 16)", "self.h = (self.h.to(x) + x).tanh(); return self.h"
    assert verdicts(check((init, step), (init, step), (init, f"{step} * 1.1"))) == "ok wrong"


def test_a_constant_is_no_sample(check):
    sampling = "", "return torch.multinomial(x.softmax(1), 1)"
    record = check(sampling, sampling, ("", "return torch.full_like(x[:, :1], 7).long()"))
    assert verdicts(record) == "ok untested"


@pytest.mark.parametrize("view", ["torch.randn(16, 32)[:, ::2]", "torch.randn(16, 16).t()"])
def test_inputs_keep_their_strides(check, view):
    twice, dense = ("", "return 2 * x"), ("", "return 2 * x.as_strided((16, 16), (16, 1))")
    assert verdicts(check(twice, twice, dense, inputs=view)) == "ok wrong"


def test_each_file_gets_the_module_beside_it(tmp_path):
    text = "import impl, torch\nreference = run = impl.f\nget_inputs = lambda: [torch.randn(9)]"
    paths = [tmp_path / str(number) / f"file{number}.py" for number in range(7)]
    for path, factor in zip(paths, (2, 2, 3, 2, 3, 3, 2), strict=True):
        path.parent.mkdir()
        name = "hypothesis" if path is paths[-1] else "impl"  # an installed package's name
        path.write_text(text.replace("impl", name))
        (path.parent / f"{name}.py").write_text(f"def f(x): return {factor} * x")
    assert verdicts(api.check(paths[0], paths[1:], **QUICK)) == "ok wrong ok wrong wrong ok"


def test_outputs_are_matched_by_key(check):
    forms = "a=x.sin(), b=x.cos()", "b=x.cos(), a=x.sin()", "b=x.sin(), a=x.cos()"
    assert verdicts(check(*(("", f"return dict({form})") for form in forms))) == "ok wrong"


def test_ties_may_be_broken_either_way(check):
    record = check(
        ("", "return x.topk(4).indices"),
        ("", "return 15 - x.flip(1).sort(descending=True, stable=True).indices[:, :4]"),
        ("", "return x.topk(5).indices[:, 1:]"),
        inputs="torch.randint(5, (64, 16)).float()",
    )
    assert verdicts(record) == "ok wrong"


def test_what_the_reference_leaves_unwritten_is_left_out(check):
    partly = "", "y = torch.empty_like(x); y[:8] = x[:8].sin(); return y"
    record = check(partly, ("", "return x.sin()"), ("", "return 1.1 * x.sin()"))
    assert verdicts(record) == "ok wrong" and "does not write them" in str(record.notices)


@pytest.mark.parametrize("requires_grad", [True, False])
def test_gradients_of_inputs_and_weights_are_checked(check, requires_grad):
    def skewed(name):
        return f"({name} + ({name} - {name}.detach()) / 50)"

    models = [
        (LAYERS[0], f"return F.linear({x}, {weight}, self.a.bias).tanh(){tail}")
        for x, weight, tail in [
            *[("x", "self.a.weight", "")] * 2,
            (skewed("x"), "self.a.weight", ""),
            ("x", skewed("self.a.weight"), ""),
            ("x", "self.a.weight", ".detach()"),
        ]
    ]
    flags = {"inputs": f"torch.randn(16, 16, requires_grad={requires_grad})"}
    record = check(*models, **flags | ({} if requires_grad else {"backward": True}))
    assert verdicts(record) == "ok wrong wrong wrong"
    causes = "gradient of input 0", "gradient of a.weight", "no backward pass"
    assert all(cause in r.reason for cause, r in zip(causes, record.instances[1:], strict=True))
    if not requires_grad:
        assert verdicts(check(models[0], models[2], **flags)) == "ok"


@pytest.mark.gpu
def test_forward_and_backward_are_timed_together(check):
    model = "self.a = nn.Linear(2048, 2048)", "return self.a(x).tanh()"
    flags = {"inputs": "torch.randn(2048, 2048)", "time": True}
    forward, both = (check(model, model, **flags, backward=x).best.time_us for x in (False, True))
    assert both > 1.5 * forward


def test_a_reference_that_never_returns_is_an_error(check):
    with pytest.raises(api.CkprofError, match="the reference model0"):
        check(("", "__import__('time').sleep(60)"), ("", "return x"), timeout=2)


def test_a_lambda_among_the_attributes_runs_in_float64_too(check):
    model = "self.a = a = nn.Linear(16, 16); self.f = lambda x: a(x)", "return self.f(x)"
    record = check(model, model)
    assert not record.failures and not any("float64" in notice for notice in record.notices)
