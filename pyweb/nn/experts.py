"""The layer that takes an MLP's place in a mixture of experts."""

from pyweb.nn import ops
from pyweb.nn.blueprint import Blueprint
from pyweb.nn.config import Config
from pyweb.nn.graph import Value
from pyweb.nn.layers import GatedMlp
from pyweb.nn.ops.activations import ACTIVATIONS
from pyweb.nn.ops.experts import MAX_EXPERTS


class SparseMlp:
    def __init__(
        self,
        weights: Blueprint,
        config: Config,
        inner: int,
        *,
        router: str = "gate",
        normalized: bool = True,
        shared: GatedMlp | None = None,
    ) -> None:
        """`shared` is an expert that takes every row, weighted by a gate of its own."""
        # Qwen's published configs say `num_experts`. Granite's, and Qwen3's once saved again, use the other name.
        count = config.size("num_local_experts" if config.has("num_local_experts") else "num_experts", most=MAX_EXPERTS)
        chosen, hidden = config.size("num_experts_per_tok", most=count), config.hidden
        self.shared = shared
        self.experts = ops.Experts(
            weights.exact_linear(hidden, {router: count} | ({"shared_expert_gate": 1} if shared else {})),
            weights.experts("experts.gate_proj", hidden, inner, count, chosen),
            weights.experts("experts.up_proj", hidden, inner, count, chosen),
            weights.experts("experts.down_proj", inner, hidden, count, chosen),
            config.choice("hidden_act", ACTIVATIONS, "silu"),
            chosen,
            normalized,
        )

    def __call__(self, x: ops.Normed, residual: Value | None = None) -> Value:
        return ops.mix_experts(x, self.experts, self.shared(x) if self.shared else None, residual)  # [rows, hidden]
