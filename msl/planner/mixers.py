"""The weight matrices of each kind of attention and recurrence that a config.json can describe."""

from collections.abc import Callable

from msl.planner.config_file import Config, item_for
from msl.planner.model import Matrix, Mixer, attention, mixer_of


def attention_in(config: Config, layer: int, is_sliding: bool) -> Mixer:
    """A layer's attention, which sees either a sliding window or the whole sequence."""

    def size(setting: str) -> int:
        general = config.number(setting, layer)
        special = config.number(f"{'sliding' if is_sliding else 'global'}_{setting}", layer)
        is_settled = setting in config.overrides or config.has("per_layer")
        return general if is_settled else special or general

    width, heads = config.required("width"), size("heads") or config.required("heads", layer)
    if (own := config.number("heads_per_layer", layer)) and "heads" not in config.overrides:
        heads = own
    if config.number("kv_rank", layer):
        mixer = _latent_attention(config, layer, heads)
        output = mixer.matrices[-1].columns
    else:
        head_width = size("head_width") or max(1, width // heads)
        kv_heads = _kv_heads(config, size("kv_heads") or heads, is_sliding)
        value_width = size("value_width") or head_width
        mixer = attention(width, heads, kv_heads, head_width, value_width)
        queries, keys, values, out = mixer.matrices
        if config.flag("square_output"):
            mixer = mixer_of(
                (queries, keys, values, Matrix(width, width)), heads, kv_heads, head_width
            )
        if config.flag("values_are_keys") and not is_sliding:
            mixer = mixer_of((queries, keys, out), heads, kv_heads, head_width)
        if reuses_keys(config, layer):
            mixer = mixer_of((queries, out), heads, kv_heads, head_width)
        output = out.columns
    gate, has_head_gates = config.get("attention_gate"), config.flag("gates_heads")
    if gate or has_head_gates:
        is_per_head = gate in ("per-head", "head_wise") or (gate is True and has_head_gates)
        mixer = mixer.with_inputs(Matrix(heads if is_per_head else output, width))
    if config.flag("scalars"):
        return mixer._replace(small_vectors=(1,))
    return mixer._replace(small_vectors=(heads,)) if config.flag("sinks") else mixer


def reuses_keys(config: Config, layer: int) -> bool:
    """Whether a layer takes its keys and values from an earlier one."""
    reusing = config.number("layers_reusing_keys")
    return reusing > 0 and layer >= config.number("layers") - reusing


def _kv_heads(config: Config, stated: int, is_sliding: bool) -> int:
    has_one = config.flag("multi_query") and not config.flag("grouped_multi_query")
    if "kv_heads" in config.overrides:
        return stated
    if has_one:
        return 1
    doubles = is_sliding and config.flag("sliding_doubles_kv")
    return 2 * stated if doubles and not config.has("sliding_kv_heads") else stated


def _latent_attention(config: Config, layer: int, heads: int) -> Mixer:
    """DeepSeek's attention, whose projections pass through low-rank matrices."""
    width, rank = config.number("width"), config.number("kv_rank", layer)
    plain, rotary = config.number("plain_width", layer), config.number("rotary_width", layer)
    value = config.number("value_width", layer) or max(1, width // heads)
    query_rank, queries = config.number("query_rank", layer), heads * (plain + rotary)
    matrices = [Matrix(queries, query_rank or width)]
    if query_rank:
        matrices.append(Matrix(query_rank, width))
    matrices += Matrix(rank + rotary, width), Matrix(heads * (plain + value), rank)
    index_heads, index_width = config.number("index_heads"), config.number("index_width")
    indexers = config.items("indexer_types")
    if index_heads and (not indexers or item_for(indexers, layer) != "shared"):
        index_queries = Matrix(index_heads * index_width, query_rank or width)
        matrices += index_queries, Matrix(index_width, width), Matrix(index_heads, width)
    config.dismiss("query_width")  # it follows from the sizes above
    head_width = max(1, (plain + rotary + value) // 2)
    return mixer_of((*matrices, Matrix(width, heads * value)), heads, heads, head_width)


def _recurrence(heads: int, *matrices: Matrix) -> Mixer:
    inner = matrices[-1].columns
    mixer = mixer_of(matrices, heads, heads, max(1, inner // heads))
    return mixer._replace(is_attention=False, small_vectors=(heads,))


def _mamba(config: Config) -> Mixer:
    width, state = config.number("width"), config.required("state_width")
    expanded = max(1, int(config.factor("expansion") * width))
    inner = config.number("inner_width") or expanded
    rank = config.number("step_rank") or -(-width // 16)
    mixer = _recurrence(
        inner,
        Matrix(2 * inner, width),
        Matrix(inner, config.required("kernel")),
        Matrix(rank + 2 * state, inner),
        Matrix(inner, rank),
        Matrix(inner, state),
        Matrix(width, inner),
    )
    return mixer._replace(small_vectors=(rank, state))


def _mamba2(config: Config) -> Mixer:
    width, heads = config.number("width"), config.required("state_heads")
    expanded = max(1, int(config.factor("expansion") * width))
    by_heads = heads * config.number("state_head_width")
    inner = config.number("inner_width") or (
        by_heads if config.flag("sized_by_heads") else expanded
    )
    convolved = inner + 2 * config.required("state_groups") * config.required("state_width")
    return _recurrence(
        heads,
        Matrix(inner + convolved + heads, width),
        Matrix(convolved, config.required("kernel")),
        Matrix(width, inner),
    )


def _gated_delta_net(config: Config) -> Mixer:
    width, heads = config.number("width"), config.number("heads")
    key_heads = config.number("linear_key_heads") or heads
    value_heads = config.number("linear_value_heads") or heads
    key_width = config.number("linear_key_width") or max(1, 3 * width // (4 * key_heads))
    value_width = config.number("linear_value_width") or 2 * key_width
    keys, values = key_heads * key_width, value_heads * value_width
    inputs = keys, keys, values, values, value_heads, value_heads
    mixer = _recurrence(
        value_heads,
        *(Matrix(rows, width) for rows in inputs),
        Matrix(2 * keys + values, config.required("kernel")),
        Matrix(width, values),
    )
    return mixer._replace(kv_heads=key_heads)


def _delta_attention(config: Config) -> Mixer:
    """Kimi's linear attention, whose two gates have a low rank."""
    width, heads = config.number("width"), config.required("linear_heads")
    head_width = config.required("linear_head_width")
    inner = heads * head_width
    return _recurrence(
        heads,
        *(Matrix(rows, width) for rows in (inner, inner, inner, head_width, head_width, heads)),
        Matrix(inner, head_width),
        Matrix(inner, head_width),
        Matrix(3 * inner, config.required("kernel")),
        Matrix(width, inner),
    )


def _lightning_attention(config: Config) -> Mixer:
    width, heads = config.number("width"), config.required("heads")
    inner = heads * (config.number("head_width") or max(1, width // heads))
    return _recurrence(heads, Matrix(3 * inner, width), Matrix(inner, width), Matrix(width, inner))


def _short_convolution(config: Config) -> Mixer:
    width = config.number("width")
    kernel = Matrix(width, config.required("kernel"))
    return _recurrence(width, Matrix(3 * width, width), kernel, Matrix(width, width))


RECURRENCES: dict[str, Callable[[Config], Mixer]] = {
    "mamba": _mamba,
    "mamba2": _mamba2,
    "gated_delta_net": _gated_delta_net,
    "delta_attention": _delta_attention,
    "lightning_attention": _lightning_attention,
    "short_convolution": _short_convolution,
}
"""What a family can put in the place of attention."""
