"""`ckprof sweep config.json`."""

import codecs
import json

import pytest

from ckprof import UsageError, ops
from ckprof.sweep.cases import read_sweeps
from ckprof.sweep.models.config import Config
from ckprof.sweep.models.defaults import DEFAULTS
from ckprof.sweep.models.layers import Model
from ckprof.sweep.models.tasks import Serving

QUICK = "--instance simt_32x32x16_t4x4 --no-edge-draws --no-time --no-baselines"
SMALL = {
    "model_type": "llama",
    "hidden_size": 80,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 1000,
    "torch_dtype": "float16",
}
DEEPSEEK = {
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_attention_heads": 128,
    "num_hidden_layers": 61,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "head_dim": 64,
    "vocab_size": 129280,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


@pytest.fixture
def layers(sweep):
    """By name, each layer's task at 3 tokens."""

    def read(config, tp=1, omissions=None, dtype=None, attention=False, norms=False):
        path = sweep(config if isinstance(config, bytes) else json.dumps(config), "config.json")
        tasks = read_sweeps([path], {}, omissions, Serving((3,), tp, dtype, attention))
        kept = (task for task in tasks if norms or task.op.name != "layernorm")
        return {name: task for task in kept for name in task.tags}

    return read


def shapes(tasks):
    return {name: (task.problem.n, task.problem.k) for name, task in tasks.items()}


def test_head_dim_need_not_be_hidden_over_heads(layers):
    assert {name: task.label for name, task in layers(SMALL).items()} == {
        "qkv": "gemm 3x256x80 fp16 NT",
        "qkv_apart": "gemm 3x256x80 fp16 NT parts=128,64,64",
        "output": "gemm 3x80x128 fp16 NT",
        "gate_up": "gemm-gated 3x192x80 fp16 NT",
        "down": "gemm 3x80x192 fp16 NT",
        "head": "gemm 3x1000x80 fp16 NT",
    }


def test_tp_splits_widths_and_never_a_kv_head(layers):
    config = SMALL | {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    assert shapes(layers(config, tp=8)) == {
        "qkv": (768, 80),
        "qkv_apart": (768, 80),
        "output": (80, 512),
        "gate_up": (24, 80),
        "down": (80, 24),
        "head": (128, 80),
    }
    assert shapes(layers(config, tp=2))["qkv"] == (20 * 128, 80)
    with pytest.raises(UsageError, match="--tp 3 does not divide the model's 32 heads"):
        layers(config, tp=3)


@pytest.mark.parametrize(
    ("family", "n"), [("llama", 240), ("qwen2", 240), ("qwen3", 1536), ("qwen3_moe", 240)]
)
def test_what_missing_keys_mean(layers, family, n):
    config = {k: v for k, v in SMALL.items() if k != "head_dim"} | {"num_key_value_heads": None}
    assert layers(config | {"model_type": family})["qkv"].problem.n == n


def test_gemma_leaves_out_defaults_under_text_config(layers):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240}
    text |= {"hidden_activation": None, "hidden_act": "gelu"}
    found = layers({"model_type": "gemma3", "text_config": text, "dtype": "float16"})
    assert shapes(found)["qkv"] == (4096, 2560)
    assert (found["gate_up"].problem.activation, found["down"].problem.dtype) == ("gelu", "fp16")


def test_deepseek_has_latent_attention_experts_and_block_scales(layers):
    found = layers(DEEPSEEK, tp=8)
    assert shapes(found) == {
        "q_a": (1536, 7168),
        "q_b": (3072, 1536),
        "kv_a": (576, 7168),
        "kv_b": (4096, 512),
        "output": (7168, 2048),
        "gate_up": (4608, 7168),
        "down": (7168, 2304),
        "experts_gate_up": (512, 7168),
        "experts_down": (7168, 256),
        "shared_gate_up": (512, 7168),
        "shared_down": (7168, 256),
        "head": (16160, 7168),
    }
    assert [name for name, task in found.items() if task.problem.scale != "block"] == ["head"]
    assert (found["experts_down"].problem.m, found["experts_down"].problem.groups) == (24, 256)
    assert shapes(layers(DEEPSEEK | {"q_lora_rank": None}))["q"] == (24576, 7168)


def test_other_quantization_is_refused_unless_a_type_is_given(layers):
    config = SMALL | {"quantization_config": {"quant_method": "bitsandbytes"}}
    with pytest.raises(UsageError, match=r"'bitsandbytes'.*--dtype bf16"):
        layers(config)
    assert layers(config, dtype="bf16")["qkv"].problem.dtype == "bf16"


@pytest.mark.parametrize("key", ["modules_to_not_convert", "ignored_layers"])
@pytest.mark.parametrize("name", ["o_proj", "model.layers.*.self_attn.o_proj", r"re:.*\.o_proj$"])
def test_listed_layers_stay_in_16_bits(layers, key, name):
    found = layers(
        DEEPSEEK | {"quantization_config": DEEPSEEK["quantization_config"] | {key: [name]}}
    )
    assert (found["output"].problem.dtype, found["down"].problem.dtype) == ("bf16", "e4m3")


def quantized(method, family="llama", **scheme):
    return {"model_type": family, "vocab_size": 32000, "torch_dtype": "float16"} | {
        "quantization_config": {"quant_method": method, **scheme}
    }


def compressed(*, ignore=("lm_head",), targets=("Linear",), inputs=None, **weights):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128} | weights
    group = {"targets": targets, "weights": weights, "input_activations": inputs}
    return quantized("compressed-tensors", config_groups={"group_0": group}, ignore=ignore)


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        (quantized("awq", bits=4, group_size=64), {"packing": "awq", "group_size": 64}),
        (quantized("gptq", group_size=-1, desc_act=True), {"packing": "gptq", "group_size": 0}),
        (quantized("gptq", bits=4, desc_act=True), {"packing": "gptq", "act_order": True}),
        (compressed(group_size=32, symmetric=True), {"group_size": 32}),
        (compressed(symmetric=False, actorder="weight"), {"zero_point": True}),
        (compressed(strategy="channel", group_size=None), {"group_size": 0}),
        (compressed(actorder="group"), {"packing": "gptq", "act_order": True}),
        (compressed(type="float", group_size=32), {"weights": "mxfp4"}),
    ],
)
def test_4_bit_models_have_their_files_packing_and_groups(layers, config, flags):
    found, flags = layers(config), {"weights": "int4", "dtype": "fp16", "m": 3} | flags
    down, gate_up = found["down"], found["gate_up"]
    assert down.problem == down.op.problem.of(n=4096, k=11008, **flags)
    assert gate_up.problem == gate_up.op.problem.of(n=11008, k=4096, **flags)
    assert found["head"].label == "gemm 3x32000x4096 fp16 NT"


@pytest.mark.parametrize(
    ("config", "kept"),
    [
        (quantized("awq", modules_to_not_convert=["down_proj", "gate"]), "down head"),
        (quantized("gptq", lm_head=True, dynamic={"-:.*attn.*": {}}), "qkv output"),
        (quantized("gptq", modules_in_block_to_quantize=[["mlp.up_proj"]]), "qkv output down head"),
        (compressed(ignore=[r"re:.*\.(o|down)_proj$"]), "output down"),
        (compressed(targets=[r"re:model\.layers\.\d+\.mlp"]), "qkv output head"),
    ],
)
def test_4_bit_models_keep_their_listed_layers(layers, config, kept):
    found = [x for x, task in layers(config).items() if not task.problem.weights]
    assert found == kept.split() + ["qkv_apart"] * ("qkv" in kept)


def test_a_layer_that_one_block_keeps_is_swept_both_ways(sweep):
    path = sweep(json.dumps(compressed(ignore=["model.layers.1.mlp.down_proj"])), "config.json")
    tasks = read_sweeps([path], {}, None, Serving((3,)))
    assert [task.problem.weights for task in tasks if "down" in task.tags] == ["int4", None]


def test_gpt_oss_has_mxfp4_experts_of_twice_the_width(layers):
    found = layers(quantized("mxfp4", "gpt_oss") | {"num_local_experts": 32})
    up = found["experts_gate_up"].problem
    assert (up.groups, up.m, up.n, up.k, up.gated) == (32, 12, 5760, 2880, False)
    assert [x for x, task in found.items() if task.problem.weights == "mxfp4"] == [
        "experts_gate_up",
        "experts_down",
    ]
    assert found["qkv"].problem.bias and shapes(found)["qkv"] == (5120, 2880)


def test_tp_must_leave_whole_groups(layers):
    with pytest.raises(UsageError, match="the layer down: --k 2752 is no multiple of its groups"):
        layers(quantized("awq"), tp=4)


def test_experts_in_fp4_are_not_swept_as_fp8(layers):
    fp4 = {"expert_dtype": "fp4"}
    for config in fp4, {"quantization_config": DEEPSEEK["quantization_config"] | fp4}:
        with pytest.raises(UsageError, match=r"fp8 with experts in .fp4.,"):
            layers(DEEPSEEK | config)
    assert layers(DEEPSEEK | {"expert_dtype": "fp8"})


def test_tp_must_leave_whole_blocks_of_fp8(layers):
    assert layers(DEEPSEEK, tp=16)
    with pytest.raises(UsageError, match=r"the layer \w+ a width of \d+, which is no multiple"):
        layers(DEEPSEEK, tp=32)


@pytest.mark.parametrize("family", sorted(DEFAULTS.keys() - {"gemma3"}))
def test_a_missing_key_has_the_default_of_transformers(layers, family):
    transformers = pytest.importorskip("transformers", reason="needs transformers")
    whole = transformers.AutoConfig.for_model(family).to_dict()
    least = {key: whole[key] for key in ("model_type", "vocab_size") if key in whole}
    assert layers(least, attention=True, norms=True) == layers(whole, attention=True, norms=True)


def test_attention_has_the_models_heads_windows_and_cap(ckprof, sweep):
    config = {"model_type": "gemma2", "sliding_window": 100, "query_pre_attn_scalar": 64}
    path = sweep(json.dumps(config), "config.json")
    tasks = read_sweeps([path], {}, None, Serving((1, 300), tp=2, attention=True))
    assert [task.label for task in tasks if "attention" in task.op.name] == [
        "attention-decode 1x4/2x2048x256 bf16 scale=0.125 softcap=50.0",
        "attention 1x4/2x300x256 bf16 causal scale=0.125 softcap=50.0",
        "attention-decode 1x4/2x2048x256 bf16 scale=0.125 window=100 softcap=50.0",
        "attention 1x4/2x300x256 bf16 causal scale=0.125 window=100 softcap=50.0",
    ]
    assert "attention-decode" in ckprof("sweep --attention --dry-run", path).out


def test_plain_mlps_have_their_own_gelu(layers):
    gpt2 = layers({"model_type": "gpt2", "n_embd": 64, "n_head": 4, "n_inner": None})["up"].problem
    bert = layers(SMALL | {"model_type": "bert", "hidden_act": "gelu"})["up"].problem
    assert (gpt2.n, gpt2.layout, gpt2.activation, gpt2.bias) == (256, "NN", "gelu", True)
    assert (bert.layout, bert.activation, bert.bias) == ("NT", "gelu-erf", True)


MIXTURE = {"num_experts_per_tok": 2, "moe_intermediate_size": 48}
ONE_GROUP = {"n_group": 1, "topk_group": 1}
FAMILIES = [
    *((name, {}) for name in ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text")),
    ("phi3", {"pad_token_id": 0}),
    ("mixtral", {"num_local_experts": 4}),
    ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}),
    ("qwen2_moe", MIXTURE | {"num_experts": 4, "shared_expert_intermediate_size": 56}),
    ("gpt_oss", {"num_local_experts": 4}),
    ("qwen3_moe", MIXTURE | {"num_experts": 4}),
    ("qwen3_moe", MIXTURE | {"num_experts": 4, "mlp_only_layers": [0]}),
    ("qwen3_moe", MIXTURE | {"num_experts": 4, "decoder_sparse_step": 3}),
    ("deepseek_v3", MIXTURE | {"n_routed_experts": 8, "first_k_dense_replace": 1, **ONE_GROUP}),
    *((name, {}) for name in ("gpt2", "bert", "roberta", "vit")),
]


@pytest.fixture
def traced(monkeypatch):
    """Traces in this process, which has imported PyTorch already."""
    torch = pytest.importorskip("torch", reason="needs the torch extra")
    pytest.importorskip("transformers", reason="needs transformers")
    from ckprof.sweep.models.tracer import Tracer, fake_tensor_tls

    monkeypatch.setattr(fake_tensor_tls, "allow_non_fake_inputs_override", None)
    yield Tracer().trace
    torch.compiler.reset()


@pytest.mark.parametrize(("family", "more"), FAMILIES)
def test_the_known_types_have_the_layers_that_a_trace_finds(traced, family, more):
    def forms(layers):
        return {x._replace(name="", split=(), parts=x.parts or (x.n,)) for x in layers}

    config = SMALL | {"model_type": family, "num_hidden_layers": 2, "hidden_size": 128} | more
    if family == "gpt2":
        config = {"model_type": family, "n_embd": 64, "n_head": 4, "n_layer": 1, "vocab_size": 99}
    if family in ("bert", "roberta", "vit", "deepseek_v3"):
        config = {k: v for k, v in config.items() if k != "head_dim"} | {"num_key_value_heads": 4}
    if family == "gemma2" and pytest.importorskip("transformers").Gemma2Model._supports_sdpa:
        config["attn_logit_softcapping"] = None  # which such a release drops
    trace, model = traced(config), Model(Config(config), 1)
    # Kernels take no experts that lie k by n, and only widths of 64 join into one launch.
    untraced = {"gpt_oss": "experts", "vit": "head"}.get(family, "none")
    assert forms(x for x in model.layers() if untraced not in x.name) <= forms(trace.layers)
    others = {x.name for x in trace.layers if not forms([x]) <= forms(model.layers())}
    assert others <= {"dense", "shared_expert_gate"}  # a head's first layer, and a single row
    assert {x for x in trace.norms if x.n == 128} <= {*model.norms()}
    attention = ops.built_in("attention").problem.of
    known = [] if family == "gpt_oss" else model.attentions()  # no kernel has its sinks
    assert {attention(**x) for x in trace.attentions} == {attention(**x) for x in known}
    assert all(x["kv_heads"] for x in trace.attentions), "decoding has another default"


def test_any_other_type_is_traced_and_no_code_of_its_own_runs(layers, traced):
    config = {"model_type": "t5", "d_model": 64, "d_ff": 96, "num_heads": 1, "num_layers": 1}
    config |= {"auto_map": {"AutoModel": "missing.Model"}, "_attn_implementation": "missing/kernel"}
    config |= {"quantization_config": {"quant_method": "awq", "group_size": 32}}
    config["quantization_config"]["modules_to_not_convert"] = ["wo"]
    found = layers(config)
    assert found["wi"].label.startswith("gemm 3x96x64 bf16 NT activation=relu weights=int4")
    assert found["wo"].label == "gemm 3x64x96 bf16 NT"
    with pytest.raises(UsageError, match="does not know it, and no remote code is run"):
        traced({"model_type": "my_own"})


@pytest.mark.parametrize(
    "encoded",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
    ],
)
def test_files_as_editors_save_them(layers, encoded):
    assert shapes(layers(encoded(json.dumps(SMALL, indent="\t")))) == shapes(layers(SMALL))


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"model_type": "mamba", "num_hidden_layers": 10**9}, "outside 0..1000"),
        (SMALL | {"hidden_act": "relu2"}, "hidden_act: 'relu2' is not known"),
        (SMALL | {"hidden_size": None}, "`hidden_size` is missing"),
        (SMALL | {"hidden_size": True}, "hidden_size: expected a whole number"),
        (SMALL | {"num_attention_heads": 0}, "num_attention_heads: '0' is outside"),
        (SMALL | {"text_config": [1]}, "`text_config` must hold keys"),
        (DEEPSEEK | {"num_hidden_layers": 10**9}, "outside 1..10000"),
        (quantized("gptq", bits=8), "no kernels.*gptq in 8 bits"),
        (quantized("awq", group_size=16), "no kernels.*groups of 16"),
        (quantized("awq", modules_to_not_convert="lm_head"), "must be a list of names"),
        (compressed(type="float", group_size=16), "no kernels.*'float4' weights"),
        (compressed(inputs={"num_bits": 8}), "no kernels.*quantised activations"),
        (compressed(ignore=["re:(mlp"]), "is no regular expression"),
        ({"architectures": ["LlamaForCausalLM"]}, "`model_type` is missing"),
        ({"hidden_size": 64}, "`model_type` is missing"),
        (b'{"model_type": "llama",\n"hidden_size": 8,}', "not valid JSON.*line 2"),
        (b'{"model_type": "llama", "model_type": "bert"}', "'model_type' is given twice"),
        (b'{"model_type": ' + b"[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(layers, config, complaint):
    with pytest.raises(UsageError, match=f"config.json.*{complaint}"):
        layers(config)


def test_the_command(ckprof, sweep):
    path = sweep(json.dumps(SMALL | {"vocab_size": 256}), "config.json")
    done = ckprof(f"sweep --tokens 1,16 {QUICK} --json", path)
    assert done.status == 0, done.err
    named = [(each["case"]["name"], each["problem"]["m"]) for each in done.records]
    assert named == [(k, m) for k in ("qkv+head", "output", "gate_up", "down") for m in (1, 16)]
    assert ckprof("sweep --tokens 0", path).status == 2


def test_json_with_cases_is_still_a_sweep(ckprof, sweep):
    path = sweep('{"cases": [{"op": "gelu", "name": "model_type"}]}', "sweep.json")
    assert ckprof("sweep --dry-run", path).status == 0
    assert "are for a model's config.json" in ckprof("sweep --tp 2", path).err
