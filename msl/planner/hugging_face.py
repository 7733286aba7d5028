"""Builds a model from a Hugging Face `config.json`, and warns of what it has to guess."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from msl.planner.config_file import Config
from msl.planner.layer_patterns import LayerType, dense_layers, layer_types
from msl.planner.mixers import RECURRENCES, attention_in, reuses_keys
from msl.planner.model import Layer, Matrix, Mixer, Model
from msl.planner.schema import TABLES
from msl.support.toml import BadValue, as_toml

_DIMENSIONS = "layers", "width", "heads", "vocabulary", "experts"
_GATED_ACTIVATIONS = "silu", "swish", "swiglu", "geglu"
_UNTIED_PREFIXES = "llama", "mistral", "mixtral", "qwen", "deepseek"
"""An unknown family whose name begins so is guessed to be like its namesake."""


def model_values(config: Config) -> dict[str, Any]:
    """The keys of [model] that the file settles. One that varies has the first layer's value."""
    values = {key: _checked(config, key) for key in _DIMENSIONS}
    if not config.has("layers") and "layers" not in config.overrides:
        listed = config.items("layer_types") or config.get("layer_pattern")
        if isinstance(listed, list | str) and config.flag("one_block_layers"):
            values["layers"] = TABLES["model"]["layers"](len(listed))
    values["ffn_width"] = _ffn_width(config, 0)
    values["gated"], values["tied_embeddings"] = _is_gated(config), _is_tied(config)
    if config.get("experts_enabled") is False and "experts" not in config.overrides:
        values["experts"] = 0
    expert_values = _expert_values(config, values["layers"])
    if values["experts"]:
        values |= expert_values
    elif "experts" not in config.overrides and not config.has("experts"):
        _reject_unread_experts(config)
    return {key: value for key, value in values.items() if value or type(value) is not int}


def _checked(config: Config, key: str) -> int:
    """A dimension that all layers share, or 0 if the file lacks it."""
    value = config.number(key)
    if key != "heads" and isinstance(listed := config.get(key), list):
        # Some families give a dense layer none.
        different = {config.number(key, layer) for layer in range(len(listed))} - {0}
        if len(different) > 1:
            raise BadValue(f"has different values, which msl cannot plan; give {key} in [model]")
        value = max(different, default=0)
    return int(TABLES["model"][key](value)) if value else 0


def _ffn_width(config: Config, layer: int) -> int:
    """The inner width of a layer's MLP, if the layer has no experts."""
    stated = config.number("ffn_width", layer)
    ratio = config.factor("ffn_ratio") or (4 if config.key_of("width") == "n_embd" else 0)
    is_adjusted, multiple = config.flag("adjusts_ffn"), config.number("ffn_multiple") or 1
    multiplier = config.factor("ffn_multiplier")
    is_doubled = config.flag("doubles_mlp_on_reuse") and reuses_keys(config, layer)
    if "ffn_width" in config.overrides:
        return stated
    if is_adjusted:  # the stated width is that of an ungated MLP with as many parameters
        stated = 2 * stated // 3
        if multiplier:
            stated = -(-int(multiplier * stated) // multiple) * multiple
    return (2 * stated if is_doubled else stated) or int(ratio * config.number("width"))


def _is_gated(config: Config) -> bool:
    if config.is_known or "gated" in config.overrides:
        return config.get("gated") is not False
    if config.model_type.lower().startswith((*_UNTIED_PREFIXES, "gemma")):
        return True
    if config.has("activation"):
        return str(config.get("activation")).lower() in _GATED_ACTIVATIONS
    return config.has("rms_norm") or config.has("experts")  # both came into use with gated MLPs


def _is_tied(config: Config) -> bool:
    key = "tie_word_embeddings"
    outer = config.outer.get(key)
    is_tied = config.flag("tied_embeddings")
    if "tied_embeddings" in config.overrides:
        return is_tied
    if isinstance(outer, bool):
        if config.has("tied_embeddings") and outer != is_tied:
            message = f"{key} has another value outside the text model, and that one is used"
            config.warn("model-guessed", key, message, "set tied_embeddings in the job's [model]")
        return outer
    if config.has("tied_embeddings"):
        return is_tied
    if not config.is_known:
        return not config.model_type.lower().startswith(_UNTIED_PREFIXES)
    if config.outer and not config.model_type.startswith(str(config.outer.get("model_type"))):
        message = f"{key} is missing; msl guesses {as_toml(is_tied)}, the text model's default"
        config.warn(
            "model-guessed", "model_type", message, "set tied_embeddings in the job's [model]"
        )
    return is_tied


def _expert_values(config: Config, layers: int) -> dict[str, Any]:
    if "dense_layers" in config.overrides:
        config.dismiss("expert_frequency", "mlp_types", "expert_layers", "first_expert_layer")
        dense = config.overrides["dense_layers"]
    else:
        dense = dense_layers(config, layers)
    values = {key: _checked(config, key) for key in ("top_k", "expert_width", "shared_width")}
    ffn_width, count = _ffn_width(config, 0), config.number("shared_experts")
    if config.flag("mlp_beside_experts"):
        values["shared_width"] = ffn_width
    elif not config.has("shared_width"):
        values["shared_width"] = values["shared_width"] or count * (
            values["expert_width"] or ffn_width
        )
    return values | {"dense_layers": dense}


def _reject_unread_experts(config: Config) -> None:
    """Keeps a model whose experts have other keys from being planned as a dense one."""
    suspects = [key for key in config.unread_keys() if re.fullmatch(r"[\w.]*experts?(_num)?", key)]
    if config.has("expert_width") and config.get("experts_enabled") is not False:
        suspects.append(config.key_of("expert_width"))
    if suspects:
        raise config.reject(
            suspects[0],
            "describes experts in a spelling that msl does not read; give experts, top_k "
            "and expert_width in [model], or experts = 0 for a dense model",
        )


def configured_model(config: Config, values: Mapping[str, Any], uniform: Model) -> Model:
    """The model with the file's own layers. `uniform` is what the keys in `values` describe."""
    types = layer_types(config, len(uniform.layers))
    recurrence = RECURRENCES[name](config) if (name := config.get("recurrence")) else None
    is_one_block = config.flag("one_block_layers") or bool({"mlp", "experts"}.intersection(types))
    config.dismiss("kv_heads", "head_width")  # latent attention and recurrences have none
    inputs, tables = _per_layer_inputs(config, len(types))
    layers = []
    for number, (kind, plain) in enumerate(zip(types, uniform.layers, strict=True)):
        mixers = _mixers(config, number, kind, recurrence)
        if mixers and "attention_parameters" not in config.overrides:
            mixers = mixers[0].with_inputs(*inputs), *mixers[1:]
        has_experts = kind == "experts" if is_one_block else plain.has_experts
        if has_experts and not uniform.experts:
            raise config.reject(config.key_of("experts"), "is needed, as some layers have experts")
        if is_one_block and mixers:
            mlp_width = 0
        elif has_experts:
            mlp_width = values.get("shared_width", 0)
        else:
            mlp_width = _ffn_width(config, number) or values["ffn_width"]
        layers.append(Layer(mixers, mlp_width, has_experts))
    if config.flag("learnt_positions"):
        tables += (Matrix(config.number("positions"), uniform.width),)
    _warn_of_guesses(config, uniform)
    latent_width = config.number("latent_width")
    return replace(
        uniform, layers=tuple(layers), latent_width=latent_width, extra_embeddings=tables
    )


def _mixers(
    config: Config, layer: int, kind: LayerType, recurrence: Mixer | None
) -> tuple[Mixer, ...]:
    mixers = []
    if kind in ("full", "sliding", "both"):
        mixer = attention_in(config, layer, kind == "sliding")
        if "attention_parameters" in config.overrides:
            mixer = mixer._replace(parameters=config.overrides["attention_parameters"], matrices=())
        mixers.append(mixer)
    if recurrence and kind in ("recurrent", "both"):
        mixers.append(recurrence)
    return tuple(mixers)


def _per_layer_inputs(config: Config, layers: int) -> tuple[tuple[Matrix, ...], tuple[Matrix, ...]]:
    """What Gemma adds from version 3n on: the matrices in each layer, and the tables for all."""
    width, each = config.number("width"), config.number("per_layer_width")
    vocabulary, streams = config.number("per_layer_vocabulary"), config.number("residual_streams")
    inputs: list[Matrix] = []
    for rank in filter(None, (each, config.number("residual_rank"))):
        inputs += Matrix(rank, width), Matrix(width, rank)
    tables = [Matrix(vocabulary, layers * each), Matrix(layers * each, width)] if each else []
    if streams > 1:
        inputs.append(Matrix(streams, width))
        tables.append(Matrix(2 * (streams - 1) * width, width))
    return tuple(inputs), tuple(tables)


def _warn_of_guesses(config: Config, model: Model) -> None:
    if config.number("prediction_layers"):
        key = config.key_of("prediction_layers")
        message = f"the layers of {key} are not counted; if the job trains them, raise layers"
        if "layers" not in config.overrides:
            config.warn("model-unread", key, message)
    if config.number("embedding_width") not in (0, model.width):
        key = config.key_of("embedding_width")
        config.warn("model-unread", key, f"{key} is not read: embeddings count at the full width")
    if config.is_known:
        return
    guesses = {"gated": model.gated}
    if not config.has("tied_embeddings") and "tie_word_embeddings" not in config.outer:
        guesses["tied_embeddings"] = model.tied_embeddings
    guessed = [f"{key} = {as_toml(v)}" for key, v in guesses.items() if key not in config.overrides]
    if "attention_parameters" not in config.overrides:
        defaults = {"kv_heads": "heads", "head_width": "width / heads"}
        guessed += (
            f"{key} = {rule}"
            for key, rule in defaults.items()
            if not (config.has(key) or config.has("kv_rank") or key in config.overrides)
        )
        guessed.append("that attention has only its usual matrices (attention_parameters)")
    states_shared = config.has("shared_width") or config.has("shared_experts")
    if model.experts and not states_shared and "shared_width" not in config.overrides:
        guessed.append("shared_width = 0")
    if guessed:
        name = (
            f"the model_type {as_toml(config.model_type)}"
            if config.model_type
            else "a model without a model_type"
        )
        message = f"msl does not know {name}, so it guesses {'; '.join(guessed)}"
        config.warn(
            "model-guessed",
            "model_type",
            message,
            "the model's size may be wrong; give these keys in the job's [model] to settle them",
        )
