"""Reads a job file, and says by key and line what is wrong with one."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from msl.diagnostics import ArgumentError, Diagnostic, MslError, Site, bad_call, plural
from msl.planner.config_file import Config, spellings
from msl.planner.hugging_face import configured_model, model_values
from msl.planner.job import DEGREES, Job
from msl.planner.model import Layer, Model, attention
from msl.planner.schema import (
    ERROR_CODE,
    EXPERT_KEYS,
    OTHER_NAMES,
    REQUIRED,
    TABLE_OF,
    TABLES,
    from_python,
)
from msl.support.arguments import as_path
from msl.support.inputs import display_name, read_text
from msl.support.toml import BadValue, TomlFile, inside, must_be, unknown_key
from msl.support.units import MAX_RANKS, checked_integer
from msl.topology import Topology, load_topology
from msl.topology.load import MachineLike, as_topology, built_in_name
from msl.tuner.calls import target_to_tune

VERSION = 1
_BOOLEAN_SETTING = re.compile(r"(?im)^[^#\"'\n=]++=[ \t]*+(?:true|false)\b")
"""TOML has only `true` and `false`, but a job file takes them in any letter case."""

JobSource = str | os.PathLike[str] | Mapping[str, Any]


class JobFile(NamedTuple):
    """A job as it was read, with the values that its file leaves open."""

    job: Job
    """Where a key lists several values, this has the first."""
    choices: Mapping[str, tuple[int, ...]]
    """The values that the file allows for each degree that it names, and for `zero`."""
    toml: TomlFile
    warnings: tuple[Diagnostic, ...] = ()
    """What was guessed or left unread in the model's config.json."""

    def single_job(self) -> Job:
        """The job. Raises MslError if a key lists several values."""
        for key, values in self.choices.items():
            if len(values) > 1:
                problem = "lists several values; give one, or search them with --search"
                raise _error(self.toml, key, problem)
        return self.job


def site_of(toml: TomlFile, key: str) -> Site | None:
    """The line of a job's key, or else of its table. A job given as a dict has no site."""
    return toml.site(TABLE_OF[key], key)


def read_job(
    source: JobSource,
    target: str | None = None,
    topology: MachineLike | None = None,
    nodes: int | None = None,
) -> JobFile:
    """Reads a job from a file or a dict of its tables. The other arguments replace its keys."""
    toml, document = _opened(source)
    values = _values(document, toml)
    own = {key: values.pop(key) for key in TABLES["model"] if key in values}
    model, warnings = _model(own, toml)
    if topology is not None:
        values["topology"] = _replacing_machine(topology, values.get("nodes", 1), nodes)
    if nodes is not None:
        values["nodes"] = checked_integer(nodes, "nodes", minimum=1)
    _require(values, toml, "sequence", "batch", "topology", "memory")
    if not isinstance(values["topology"], Topology):
        values["topology"] = _topology(values["topology"], toml)
    choices = {key: _several(values[key]) for key in (*DEGREES, "zero") if key in values}
    values.update({key: options[0] for key, options in choices.items()})
    job = Job(model, **values)
    if job.gpus > MAX_RANKS:
        problem = f"makes {job.gpus:,} GPUs, but msl plans for at most {MAX_RANKS:,}"
        raise _error(toml, "nodes", problem)
    if not model.experts and max(choices.get("etp", (1,))) > 1:
        raise _error(toml, "etp", "splits experts, but the model has none")
    runtime = target_to_tune(job.target if target is None else target, job.topology)
    job = job._replace(target=runtime.name if runtime else None)
    return JobFile(job, choices, toml, tuple(warnings))


def _opened(source: JobSource) -> tuple[TomlFile, Mapping[str, Any]]:
    if isinstance(source, Mapping):
        return TomlFile(None, "", ERROR_CODE), source
    file = as_path(source, "a job", "a path or a dict")
    text = _BOOLEAN_SETTING.sub(_with_lower_case_value, read_text(file, "a job file", ERROR_CODE))
    toml = TomlFile(display_name(file), text, ERROR_CODE, _normalized)
    return toml, toml.parse("job file")


def _error(toml: TomlFile, key: str, problem: str) -> ArgumentError:
    return toml.error((TABLE_OF[key], key), problem)


def _with_lower_case_value(match: re.Match[str]) -> str:
    key, _, value = match[0].partition("=")
    return f"{key}={value.lower()}"


def _normalized(key: object) -> str:
    return str(key).lower().replace("-", "_")


def _several(value: int | tuple[int, ...]) -> tuple[int, ...]:
    return value if isinstance(value, tuple) else (value,)


def _values(document: Mapping[str, Any], toml: TomlFile) -> dict[str, Any]:
    """The checked values of all tables together."""
    with toml.checking():
        tables = _with_normalized_keys(document)
    toml.check_version(tables.pop("version", None), VERSION, "job file")
    values = {}
    for name, table in tables.items():
        with toml.checking(name):
            if name not in TABLES:
                raise _misplaced_key(name, None)
            if not isinstance(table, Mapping):
                raise must_be(f"a table, written [{name}]", table)
            for key, value in _with_normalized_keys(table).items():
                with inside(key):
                    if key not in TABLES[name]:
                        raise _misplaced_key(key, name)
                    values[key] = TABLES[name][key](from_python(value))
    return values


def _with_normalized_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    normalized: dict[str, Any] = {}
    for key, value in table.items():
        if _normalized(key) in normalized:
            raise BadValue("is given twice; letter case does not tell keys apart", str(key))
        normalized[_normalized(key)] = value
    return normalized


def _misplaced_key(key: str, table: str | None) -> BadValue:
    """The problem with a key that `table` does not take, with advice on what was meant."""
    if key in TABLE_OF:
        return BadValue(f"belongs in [{TABLE_OF[key]}]")
    if key == "edp":
        return BadValue("is not a key: it is the ranks divided by etp, ep and pp")
    others = OTHER_NAMES | {
        name: own for own in reversed(TABLES["model"]) for name in spellings().get(own, ())
    }
    short = re.sub("_model(?=_parallel)|_(size|degree)$", "", key)
    if own := others.get(key) or others.get(short):
        where = "" if TABLE_OF[own] == table else f" in [{TABLE_OF[own]}]"
        return BadValue(f"is not a known key; did you mean {own!r}{where}?")
    return unknown_key(key, TABLES[table] if table else ("version", *TABLES))


def _require(values: Mapping[str, Any], toml: TomlFile, *keys: str, config: str = "") -> None:
    """Raises MslError for a missing key. `config` is the config.json that lacks it too."""
    for key in keys:
        if key not in values:
            also = f", and {config} has no {spellings()[key][0]}" if config else ""
            raise _error(toml, key, f"is missing{also}; it is {REQUIRED[key]}")


def _model(own: dict[str, Any], toml: TomlFile) -> tuple[Model, list[Diagnostic]]:
    """The model that the job's `own` keys describe, over those of its config.json."""
    if "config" not in own:
        values = dict(own)
        _require(values, toml, "layers", "width", "heads", "vocabulary")
        _check_attention(values, toml)
        return _uniform_model(values, own, toml), []
    config = Config(_config_path(own.pop("config"), toml), own)
    with config.checking():
        values = model_values(config) | own
        _require(values, toml, "layers", "width", "heads", "vocabulary", config=config.file)
        if not config.is_known and not config.has("kv_rank"):
            stated = {key: config.number(key) for key in ("kv_heads", "head_width")}
            _check_attention(values | {key: n for key, n in stated.items() if n}, toml)
        model = configured_model(config, values, _uniform_model(values, own, toml, config.file))
    for layer in model.layer_counts:
        if mixer := layer.attention:
            _check_attention(values | mixer._asdict(), toml)
    return model, config.warnings()


def _uniform_model(
    values: dict[str, Any], own: Mapping[str, Any], toml: TomlFile, config: str = ""
) -> Model:
    """The model whose layers differ only in whether they have experts."""
    count, width, heads = values["layers"], values["width"], values["heads"]
    if max(own.get("dense_layers", ()), default=0) >= count:
        problem = f"goes beyond the {plural(count, 'layer')}, which count from 0"
        raise _error(toml, "dense_layers", problem)
    head_width = values.get("head_width", width // heads)
    mixer = attention(width, heads, values.get("kv_heads", heads), head_width, head_width)
    if "attention_parameters" in values:
        mixer = mixer._replace(parameters=values["attention_parameters"], matrices=())
    if values.get("experts"):
        dense = values.get("dense_layers", ())
        _complete_experts(values, toml, config)
    else:
        dense = range(count)
        for key in EXPERT_KEYS:
            if own.get(key):
                problem = "describes experts, but 'experts' does not give their number"
                raise _error(toml, key, problem)
        _require(values, toml, "ffn_width", config=config)
    plain = Layer((mixer,), values["ffn_width"])
    sparse = Layer((mixer,), values.get("shared_width", 0), has_experts=True)
    layers = tuple(plain if layer in dense else sparse for layer in range(count))
    keys = "gated", "tied_embeddings", "experts", "top_k", "expert_width"
    return Model(width, values["vocabulary"], layers, **{k: values[k] for k in keys if k in values})


def _complete_experts(values: dict[str, Any], toml: TomlFile, config: str) -> None:
    """Lets the width of an MLP and that of an expert stand in for each other."""
    if not values.get("dense_layers") and "expert_width" in values:
        values.setdefault("ffn_width", values["expert_width"])
    _require(values, toml, "top_k", "ffn_width", config=config)
    if values["top_k"] > values["experts"]:
        raise _error(toml, "top_k", f"is more than the {plural(values['experts'], 'expert')}")
    values.setdefault("expert_width", values["ffn_width"])


def _check_attention(values: Mapping[str, Any], toml: TomlFile) -> None:
    width, heads = values["width"], values["heads"]
    if "head_width" not in values and width % heads:
        problem = f"is {heads}, which does not divide width {width}; give head_width"
        raise _error(toml, "heads", problem)
    if heads % (kv_heads := values.get("kv_heads", heads)):
        raise _error(toml, "kv_heads", f"is {kv_heads}, which does not divide the {heads} heads")


def _config_path(name: str, toml: TomlFile) -> str:
    path = os.path.join(os.path.dirname(toml.file or ""), os.path.expanduser(name))
    if os.path.isdir(path):
        path = os.path.join(path, "config.json")
    if not os.path.isfile(path):
        advice = "paths start at the job file, and no model is downloaded"
        raise _error(toml, "config", f"names {path}, which is not a file; {advice}")
    return path


def _replacing_machine(machine: MachineLike, own_nodes: int, nodes: int | None) -> Topology:
    topology = as_topology(machine)
    if nodes is None and own_nodes > 1 and (topology.node_count or 1) > 1:
        problem = f"{topology.name} has several nodes already, and the job has nodes = {own_nodes}"
        raise bad_call("bad-argument", problem, "give nodes too: the number of its copies")
    return topology


def _topology(name: str, toml: TomlFile) -> Topology:
    """A built-in machine, or a file whose path starts at the job file."""
    folder = os.path.dirname(toml.file or "") or os.curdir
    path = os.path.join(folder, os.path.expanduser(name))
    is_file = os.path.isfile(path) and name not in (built_in_name(name), "-")
    if not is_file and (name == "-" or (os.path.exists(name) and not built_in_name(name))):
        raise _error(toml, "topology", f"names {path}, which is not a file")
    try:
        return load_topology(os.path.normpath(path) if is_file else name)
    except MslError as error:
        first, *others = error.diagnostics
        if first.site is None or not first.site.file.endswith(os.path.basename(path)):
            first = first._replace(site=site_of(toml, "topology"), quotes_source=False)
        raise ArgumentError(first, *others) from None
