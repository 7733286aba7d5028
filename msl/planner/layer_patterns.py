"""Which layers of a config.json have attention, a recurrence or experts."""

from typing import Any, Literal

from msl.planner.config_file import Config, item_for
from msl.planner.schema import TABLES
from msl.support.toml import as_toml, must_be

LayerType = Literal["full", "sliding", "recurrent", "both", "mlp", "experts"]
"""A layer's mixer. A layer of the last two types has none, and is that block alone."""

_LAYER_TYPES: dict[str, LayerType] = {
    "*": "full",
    "1": "full",
    "attention": "full",
    "full_attention": "full",
    "indexed_attention": "full",
    "sliding_attention": "sliding",
    "chunked_attention": "sliding",
    "M": "recurrent",
    "0": "recurrent",
    "conv": "recurrent",
    "mamba": "recurrent",
    "linear_attention": "recurrent",
    "-": "mlp",
    "mlp": "mlp",
    "E": "experts",
    "moe": "experts",
}
_HAS_EXPERTS = {"dense": False, "0": False, "sparse": True, "moe": True, "1": True}


def layer_types(config: Config, layers: int) -> list[LayerType]:
    """The type of each layer, from a list or a pattern, or else from the family's rule."""
    by_rule = _types_by_rule(config, layers)
    pattern = config.get("layer_pattern")
    if pattern is not None and not isinstance(pattern, str):
        raise must_be("a string with a character for each layer", pattern)
    names = config.items("layer_types")
    setting = "layer_types" if names else "layer_pattern"
    if not (names or pattern) or config.flag("attention_beside_recurrence"):
        if config.flag("needs_layer_types"):
            raise config.reject("layer_types", f"is needed in a {config.model_type} model")
        return by_rule
    config.get(setting)  # so that an error is placed at its key
    listed = names or list(pattern or "")
    types = [_type_named(config, setting, item_for(listed, layer)) for layer in range(layers)]
    if config.flag("ends_with_full_attention"):
        types[-1] = "full"
    return types


def _type_named(config: Config, setting: str, name: Any) -> LayerType:
    found = _LAYER_TYPES.get(str(name))
    if found is None or (found == "recurrent" and not config.get("recurrence")):
        key = config.key_of(setting)
        message = (
            f"{key} has layers of type {as_toml(name)}, which msl cannot size in this family; "
            "they are counted as attention"
        )
        config.warn("model-unread", key, message)
        return "full"
    return found


def _types_by_rule(config: Config, layers: int) -> list[LayerType]:
    if config.flag("attention_beside_recurrence"):
        return ["both" for _ in range(layers)]
    other: LayerType = "recurrent" if config.get("recurrence") else "sliding"
    if other == "sliding" and not config.get("attention_interval_of_family"):
        return ["full" for _ in range(layers)]
    from_one, from_zero = config.items("full_layers_from_one"), config.items("full_layers")
    config.dismiss("recurrent_layers")  # they are the rest
    period, offset = config.number("attention_period"), config.number("attention_offset")
    interval = config.number("attention_interval") or config.number("attention_interval_of_family")
    if from_one is not None:
        full = [layer + 1 in from_one for layer in range(layers)]
    elif from_zero is not None:
        full = [layer in from_zero for layer in range(layers)]
    elif period:
        full = [layer % period == offset for layer in range(layers)]
    else:
        full = [interval > 0 and (layer + 1) % interval == 0 for layer in range(layers)]
    if config.get("starts_with_full_attention") is not None and from_one is None:
        full[0] = config.flag("starts_with_full_attention")
    full[-1] |= config.flag("ends_with_full_attention")
    return ["full" if is_full else other for is_full in full]


def dense_layers(config: Config, layers: int) -> frozenset[int]:
    """The layers without experts. A list of all layers takes precedence over a rule."""
    first, last = config.number("first_expert_layer"), config.get("last_expert_layer")
    last = layers if last in (None, -1) else config.number("last_expert_layer")
    step = config.number("expert_step") or 1
    period, offset = config.number("expert_period") or 1, config.number("expert_offset")
    listed = TABLES["model"]["dense_layers"](config.items("mlp_only_layers") or [])
    sparse = config.items("expert_layers")
    frequency = config.get("expert_frequency")
    every = 1 if isinstance(frequency, list) else config.number("expert_frequency") or 1
    if names := config.items("mlp_types") or (isinstance(frequency, list) and frequency):
        config.get("mlp_types" if config.get("mlp_types") else "expert_frequency")
        return frozenset(n for n in range(layers) if not _has_experts(item_for(names, n)))
    if sparse is not None:
        return frozenset(n for n in range(layers) if n not in sparse)
    return frozenset(
        n
        for n in range(layers)
        if n in listed
        or not first <= n <= last
        or n % every
        or (n + 1) % step
        or n % period != offset
    )


def _has_experts(name: Any) -> bool:
    """Some families qualify the name with their way of routing, as in `hash_moe`."""
    if isinstance(name, bool):
        return name
    known = _HAS_EXPERTS.get(str(name).rpartition("_")[2])
    if known is None:
        raise must_be('a list of "dense" and "sparse", or of 0 and 1', name)
    return known
