"""Reads a model's shape from a Hugging Face `config.json`."""

import json
import re
from typing import Any

from msl.diagnostics import file_error
from msl.planner.schema import ERROR_CODE, EXPERT_KEYS, MAX_COUNT, MAX_LAYERS, TABLES
from msl.support.inputs import line_at, read_text
from msl.support.toml import BadValue, check_integer, path_text

SPELLINGS = {
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "width": ("hidden_size", "n_embd", "d_model"),
    "heads": ("num_attention_heads", "n_head", "n_heads"),
    "kv_heads": ("num_key_value_heads", "num_kv_heads"),
    "head_width": ("head_dim",),
    "ffn_width": ("intermediate_size_mlp", "intermediate_size", "n_inner", "ffn_dim"),
    "vocabulary": ("vocab_size",),
    "tied_embeddings": ("tie_word_embeddings",),
    "experts": ("num_local_experts", "n_routed_experts", "num_experts"),
    "top_k": ("num_experts_per_tok",),
    "expert_width": ("moe_intermediate_size",),
    "shared_width": ("shared_expert_intermediate_size",),
}
_UNTIED_FAMILIES = "llama", "mistral", "mixtral", "qwen", "deepseek"
"""Other families tie their embeddings unless the file says otherwise."""


class _Config:
    """The top object of a config.json. It remembers the last key read, for error messages."""

    def __init__(self, table: dict[str, Any]) -> None:
        self.table = table
        self.key = ""

    def get(self, *keys: str) -> Any:
        """The value of the first of `keys` that is set, or None."""
        self.key = next((key for key in keys if self.table.get(key) is not None), keys[0])
        return self.table.get(self.key)

    def number(self, *keys: str) -> int:
        return check_integer(self.get(*keys) or 0, 0, MAX_COUNT)


def read_config(file: str, knows_experts: bool) -> dict[str, Any]:
    """The keys of [model] that the file settles. `knows_experts` is whether the job gives those."""
    text = read_text(file, "a config.json", ERROR_CODE)
    try:
        table = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        line = getattr(error, "lineno", 0)
        raise file_error(ERROR_CODE, f"this file is not valid JSON: {cause}", file, line) from None
    if not isinstance(table, dict):
        raise file_error(ERROR_CODE, "this is not a model's config.json: it holds no object", file)
    start = 0
    if isinstance(inner := table.get("text_config"), dict):  # the rest may describe a vision model
        table = {"tie_word_embeddings": table.get("tie_word_embeddings")} | inner
        start = max(0, text.find('"text_config"'))
    config = _Config(table)
    try:
        return _model_values(config, knows_experts)
    except BadValue as bad:
        found = re.compile(re.escape(f'"{config.key}"')).search(text, start)
        line = line_at(text, found.start()) if found else 0
        message = f"{path_text((config.key, *bad.path))} {bad.problem}"
        raise file_error(ERROR_CODE, message, file, line) from None


def _model_values(config: _Config, knows_experts: bool) -> dict[str, Any]:
    values = {
        key: TABLES["model"][key](value)
        for key, spellings in SPELLINGS.items()
        if (value := config.get(*spellings)) is not None
    }
    family = str(config.get("model_type")).lower()
    activation = str(config.get("hidden_act", "hidden_activation", "activation_function")).lower()
    values.setdefault("tied_embeddings", not family.startswith(_UNTIED_FAMILIES))
    is_gated_family = family.startswith((*_UNTIED_FAMILIES, "gemma"))
    values["gated"] = is_gated_family or activation in ("silu", "swish", "swiglu", "geglu")
    if config.get("n_embd") and "width" in values:
        values.setdefault("ffn_width", 4 * values["width"])
    if config.get("multi_query") is True and not config.get("new_decoder_architecture"):
        values["kv_heads"] = 1
    if config.number("kv_lora_rank") and {"width", "heads"} <= values.keys():
        values |= _latent_attention(config, values["width"], values["heads"])
    if "experts" not in values and not knows_experts:
        _reject_unread_experts(config)
    if not values.get("experts"):
        return {key: value for key, value in values.items() if key not in EXPERT_KEYS}
    if config.get("intermediate_size_mlp"):  # then the usual key is an expert's width
        values.setdefault("expert_width", config.number("intermediate_size"))
    if shared := config.number("n_shared_experts") or (1 if family.startswith("llama4") else 0):
        values["shared_width"] = shared * values.get("expert_width", values.get("ffn_width", 0))
    return values | {"dense_layers": _dense_layers(config)}


def _reject_unread_experts(config: _Config) -> None:
    """Keeps a model whose experts have other keys from being planned as a dense one."""
    for key in config.table:
        if re.fullmatch(r"\w*experts|moe_intermediate_size", key) and config.get(key):
            raise BadValue(
                "describes experts in a spelling that msl does not read; give experts, top_k "
                "and expert_width in [model], or experts = 0 for a dense model"
            )


def _latent_attention(config: _Config, width: int, heads: int) -> dict[str, int]:
    """The sizes of DeepSeek's attention, whose projections pass through low-rank matrices."""
    plain, rotary = config.number("qk_nope_head_dim"), config.number("qk_rope_head_dim")
    value, query_rank = config.number("v_head_dim"), config.number("q_lora_rank")
    rank, query_width = config.number("kv_lora_rank"), heads * (plain + rotary)
    queries = query_rank * (width + query_width) if query_rank else width * query_width
    keys_and_values = width * (rank + rotary) + rank * heads * (plain + value)
    return {
        "kv_heads": heads,
        "head_width": max(1, (plain + rotary + value) // 2),
        "attention_parameters": queries + keys_and_values + heads * value * width,
    }


def _dense_layers(config: _Config) -> frozenset[int]:
    """The layers without experts, up to MAX_LAYERS, as the job may change the layer count."""
    listed: frozenset[int] = TABLES["model"]["dense_layers"](config.get("mlp_only_layers") or [])
    first, every = config.number("first_k_dense_replace"), config.number("moe_layer_freq") or 1
    step = config.number("decoder_sparse_step", "interleave_moe_layer_step") or 1
    return listed | {n for n in range(MAX_LAYERS) if n < first or n % every or (n + 1) % step}
