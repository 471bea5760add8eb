"""The Axolotl plugin: `plugins: [varattn.integrations.axolotl.VarattnPlugin]`."""

from typing import Any

from axolotl.integrations.base import BasePlugin

from varattn.hf import NAME

# Under these, Axolotl packs with position ids that restart, and needs no library of kernels.
_REPLACED = ("sdpa", "eager")
_OTHER_ATTENTIONS = (
    *("flash_attention", "flex_attention", "xformers_attention", "sage_attention"),
    *("sdpa_varlen", "gemma4_hybrid_attn_impl"),
)


class VarattnPlugin(BasePlugin):
    def register(self, cfg: dict[str, Any]) -> None:
        """Axolotl calls this before it checks the config, where our name would be refused."""
        chosen = cfg.get("attn_implementation")
        others = [name for name in _OTHER_ATTENTIONS if cfg.get(name)]
        if others or chosen not in (None, NAME, *_REPLACED):
            setting = others[0] if others else f"attn_implementation: {chosen}"
            raise ValueError(
                f"the varattn plugin replaces the attention, but the config also has `{setting}`; "
                "remove one of them"
            )
        _refuse_sharded_sequences(cfg)
        has_a_flag = cfg.get("sdp_attention") or cfg.get("eager_attention")  # the older spelling
        if chosen == NAME or (chosen is None and not has_a_flag):
            cfg["attn_implementation"] = "sdpa"
        cfg["sdpa_varlen"] = False  # its patch would leave out the masks

    def post_model_build(self, cfg: Any, model: Any) -> None:
        _refuse_sharded_sequences(
            cfg
        )  # again, now that Axolotl and other plugins have filled it in
        model.set_attn_implementation(NAME)
        if model.config.get_text_config()._attn_implementation != NAME:
            raise NotImplementedError(
                f"transformers cannot switch {type(model).__name__} to varattn's attention; "
                "remove the varattn plugin"
            )


def _refuse_sharded_sequences(cfg: Any) -> None:
    sizes = {name: cfg.get(name) for name in ("context_parallel_size", "sequence_parallel_degree")}
    sizes["context_parallel.size"] = dict(cfg.get("context_parallel") or {}).get("size")
    for name, size in sizes.items():
        if int(size or 1) > 1:
            raise ValueError(
                f"`{name}` is {size}, but varattn would attend within each shard alone; remove "
                "that setting or the varattn plugin"
            )
