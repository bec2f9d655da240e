"""Lists the linear layers of each architecture, as one of `tp` GPUs holds them under vLLM."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ckprof.core.errors import UsageError
from ckprof.core.plan import round_up
from ckprof.core.values import Choice, Integer, Real, Text
from ckprof.sweep.models.config import Config
from ckprof.sweep.models.defaults import DEFAULTS, EPSILONS
from ckprof.sweep.models.modules import HEAD, paths_of

_ACTIVATIONS = Choice(
    ["silu", "relu", "gelu_pytorch_tanh", "gelu_new", "gelu"],
    dict.fromkeys(["gelu_pytorch_tanh", "gelu_new", "gelu_fast"], "gelu")
    | {"gelu": "gelu-erf", "quick_gelu": "gelu-quick", "swish": "silu"},
)
_VOCABULARY_STEP = 64  # vLLM pads to this before it splits
_MOST_LAYERS = 10_000
_ENCODERS = "bert", "roberta", "vit"
UNGATED = "gpt2", *_ENCODERS


class Layer(NamedTuple):
    name: str
    n: int
    k: int
    bias: bool = False
    activation: str | None = None
    gated: bool = False
    experts: int = 0
    rows_per_token: int = 1
    layout: str = "NT"
    split: tuple[int, ...] = ()  # the widths that are one GPU's share of a larger one
    parts: tuple[int, ...] = ()  # the widths of the layers that `transformers` has in its place

    def without_gate(self) -> "Layer":
        """Returns a gated layer as one plain product, for a gate that no kernel fuses."""
        return self._replace(n=2 * self.n, gated=False, activation=None) if self.gated else self


class Norm(NamedTuple):
    n: int
    rms: bool
    epsilon: float
    residual: bool
    write_sum: bool

    @property
    def name(self) -> str:
        return "add_norm" if self.residual else "norm"


class Trace(NamedTuple):
    layers: dict[Layer, list[list[str]]]  # with the paths of its modules, in each block
    norms: list[Norm]
    attentions: list[Mapping[str, Any]]  # their flags
    left_out: Counter[str]  # GEMMs, by the reason


def of_text(file: Config) -> tuple[Config, str]:
    """Returns the keys of a model's text part, and its type."""
    given = Config({**file.values, **file.section("text_config")})
    if (kind := given.get(Text("a name"), "model_type")) is None:
        raise UsageError("`model_type` is missing")
    return given, kind


class Model:
    """Is of one of the types in DEFAULTS."""

    def __init__(self, file: Config, tp: int) -> None:
        given, self.type = of_text(file)
        self.config, self._tp = Config({**DEFAULTS[self.type], **given.values}), tp
        self._hidden = self.config.count("hidden_size", "n_embd")
        self._heads = self.config.count("num_attention_heads", "n_head")
        keys = "num_experts", "num_local_experts", "n_routed_experts"
        self._experts = self.config.get(Integer(), *keys)

    def layers(self) -> Iterator[Layer]:
        attention = self._latent_attention() if self.type == "deepseek_v3" else self._attention()
        for layer in (*attention, *self._mlps()):
            layout = "NN" if self.type == "gpt2" else "NT"
            yield layer._replace(layout=layout, split=layer.split if self._tp > 1 else ())
        if words := self.config.get(Integer(1), "vocab_size"):
            padded = round_up(words, _VOCABULARY_STEP) if self._tp > 1 else words
            is_encoder = self.type in ("bert", "roberta")
            yield Layer("head", self._share(padded, "padded words"), self._hidden, is_encoder)

    def norms(self) -> list[Norm]:
        """Returns the first, those that add a block's residual, and the last."""
        if self.type.startswith("gemma"):  # they come in pairs, which Inductor fuses
            return []
        keys = "rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon"
        epsilon = self.config.get(Real(0), *keys) or EPSILONS.get(self.type, 1e-6)
        norm = self._hidden, self.type not in UNGATED, epsilon
        forms = (False, False), (True, True), (True, False)
        return [Norm(*norm, *form) for form in forms]

    def attentions(self) -> list[Mapping[str, Any]]:
        if self.type == "deepseek_v3":
            return []
        scalar = self.config.get(Real(1e-12), "query_pre_attn_scalar")
        flags = dict[str, Any](
            zip(("heads", "kv_heads", "head_dim"), self._own_heads(), strict=True)
        )
        flags |= {"softcap": self.config.get(Real(), "attn_logit_softcapping")}
        return [flags | {"scale": scalar and scalar**-0.5, "causal": self.type not in _ENCODERS}]

    def _share(self, whole: int, of_what: str) -> int:
        if whole % self._tp:
            raise UsageError(f"--tp {self._tp} does not divide the model's {whole} {of_what}")
        return whole // self._tp

    def _own_heads(self) -> tuple[int, int, int]:
        """Returns this GPU's numbers of query heads and of KV heads, and the size of each."""
        config, heads = self.config, self._share(self._heads, "heads")
        width = config.count("head_dim", otherwise=self._hidden // self._heads)
        kv_heads = config.count("num_key_value_heads", otherwise=self._heads)
        # A KV head is never cut: several GPUs hold the same one.
        kv_heads = 1 if self._tp % kv_heads == 0 else self._share(kv_heads, "KV heads")
        return heads, kv_heads, width

    def _attention(self) -> Iterator[Layer]:
        config, (heads, kv_heads, width) = self.config, self._own_heads()
        bias = config.has("attention_bias")
        qkv_bias = config.has("qkv_bias") if "qkv_bias" in config.values else bias
        q, kv = heads * width, kv_heads * width
        parts = () if self.type in ("gpt2", "phi3") else (q, kv, kv)
        yield Layer("qkv", q + 2 * kv, self._hidden, qkv_bias, split=(q, kv), parts=parts)
        yield Layer("output", self._hidden, q, bias, split=(q,))

    def _latent_attention(self) -> Iterator[Layer]:
        config, heads = self.config, self._share(self._heads, "heads")
        plain, rotary = config.count("qk_nope_head_dim"), config.count("qk_rope_head_dim")
        value, kv_rank = config.count("v_head_dim"), config.count("kv_lora_rank")
        bias = config.has("attention_bias")
        if q_rank := config.get(Integer(), "q_lora_rank"):
            yield Layer("q_a", q_rank, self._hidden, bias)
        q, kv, output = heads * (plain + rotary), heads * (plain + value), heads * value
        yield Layer("q_b" if q_rank else "q", q, q_rank or self._hidden, split=(q,))
        yield Layer("kv_a", kv_rank + rotary, self._hidden, bias)
        yield Layer("kv_b", kv, kv_rank, split=(kv,))
        yield Layer("output", self._hidden, output, bias, split=(output,))

    def _mlps(self) -> Iterator[Layer]:
        config = self.config
        experts, routed = self._experts, self._blocks_with_experts()
        if not all(routed):
            usual = 4 * self._hidden if self.type == "gpt2" else None
            yield from self._mlp("", config.count("intermediate_size", "n_inner", otherwise=usual))
        if any(routed):
            width = config.count("moe_intermediate_size", "intermediate_size")
            rows = config.count("num_experts_per_tok")
            if self.type != "deepseek_v3":  # which routes in fp32
                yield Layer("router", experts, self._hidden, self.type == "gpt_oss")
            for layer in self._mlp("experts_", width):
                layer = layer._replace(experts=experts, rows_per_token=rows, bias=False)
                yield layer.without_gate() if self.type == "gpt_oss" else layer
            shared = width * (config.get(Integer(), "n_shared_experts") or 0)
            if shared := shared or config.get(Integer(), "shared_expert_intermediate_size"):
                yield from self._mlp("shared_", shared)

    def paths(self, layer: Layer) -> list[list[str]]:
        """Returns the paths that the layer's module may have, in each block that has it."""
        if layer.name in ("head", "router"):  # which is never quantised
            return [[HEAD] if layer.name == "head" else []]
        is_routed = layer.name.startswith(("experts", "shared"))
        is_mlp, routed = layer.name.endswith(("up", "down")), self._blocks_with_experts()
        blocks = (i for i, kind in enumerate(routed) if not is_mlp or kind == is_routed)
        return [paths_of(layer.name, block) for block in blocks]

    def _blocks_with_experts(self) -> list[bool]:
        config = self.config
        first = config.get(Integer(), "first_k_dense_replace") or 0
        step = config.count("decoder_sparse_step", otherwise=1)
        dense = config.values.get("mlp_only_layers") or []
        if not isinstance(dense, list) or any(type(each) is not int for each in dense):
            raise UsageError("`mlp_only_layers` must be a list of whole numbers")
        count = config.get(Integer(1, _MOST_LAYERS), "num_hidden_layers", "n_layer") or _MOST_LAYERS
        if not self._experts:
            return [False] * count
        without = {*dense}
        return [i >= first and (i + 1) % step == 0 and i not in without for i in range(count)]

    def _mlp(self, prefix: str, whole_width: int) -> Iterator[Layer]:
        config, width = self.config, self._share(whole_width, "columns of an MLP")
        keys = "hidden_activation", "activation_function", "hidden_act"
        activation = config.get(_ACTIVATIONS, *keys) or "silu"
        gated, bias = self.type not in UNGATED, config.has("mlp_bias")
        name = prefix + ("gate_up" if gated else "up")
        yield Layer(name, width, self._hidden, bias, activation, gated, split=(width,))
        yield Layer(f"{prefix}down", self._hidden, width, bias, split=(width,))
