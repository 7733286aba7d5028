"""Reads a job file, and says by key and line what is wrong with one."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from msl.backends.msccl.hazards import default_target
from msl.backends.msccl.targets import target_named
from msl.diagnostics import ArgumentError, Diagnostic, MslError, Site, bad_call, plural
from msl.planner.hugging_face import SPELLINGS, read_config
from msl.planner.job import DEGREES, Job, Model
from msl.planner.schema import EXPERT_KEYS, OTHER_NAMES, REQUIRED, TABLE_OF, TABLES
from msl.support.inputs import read_text
from msl.support.toml import Mistake, check_version, key_line, known_key, parse_toml, shown
from msl.support.units import MAX_RANKS
from msl.topology import Topology, load_topology
from msl.topology.load import built_in_name

VERSION = 1

JobSource = str | os.PathLike[str] | Mapping[str, Any]


class Places(NamedTuple):
    """Finds keys in a job file's text. A job that is given as a dict has no `file`."""

    file: str | None
    text: str = ""

    def site(self, key: str, table: str | None = None) -> Site | None:
        """The key's line, or else its table's. A `table` of "" is the top of the file."""
        if self.file is None:
            return None
        text, table = _plain(self.text), TABLE_OF.get(key) if table is None else table
        start = key_line(text, table) if table else 0
        dotted = key_line(text, f"{table}.{key}") if table else 0
        line = key_line(text, _plain(key), start + 1) if start or not table else 0
        return Site(self.file, dotted or line or start)

    @contextmanager
    def blaming(self, key: str, table: str | None = None) -> Iterator[None]:
        try:
            yield
        except Mistake as mistake:
            raise bad_job(f"{shown(key)} {mistake}", self.site(key, table)) from None


class JobFile(NamedTuple):
    job: Job
    """Where a key lists several values, this has the first."""
    choices: Mapping[str, tuple[int, ...]]
    """The values that the file allows for each degree that it names, and for `zero`."""
    places: Places

    def single_job(self) -> Job:
        for key, values in self.choices.items():
            if len(values) > 1:
                with self.places.blaming(key):
                    raise Mistake("lists several values; give one, or search them with --search")
        return self.job


def bad_job(problem: str, site: Site | None, *details: str) -> ArgumentError:
    """The line is not quoted, as it may be in any encoding."""
    return ArgumentError(Diagnostic("bad-job", problem, site, details, quotes_source=False))


def read_job(source: JobSource, target: str | None = None) -> JobFile:
    """`target` replaces the file's own."""
    if isinstance(source, Mapping):
        document, places = source, Places(None)
    elif isinstance(source, str | os.PathLike):
        file = os.fspath(source)
        text = read_text(file, "a job file", bad_job)
        text = re.sub(r"(?im)^[^#\"'\n=]++=[ \t]*+(?:true|false)\b", _lowered_flag, text)
        places = Places("<stdin>" if file == "-" else file, text)
        document = parse_toml(text, places.file or file, "job file", bad_job)
    else:
        raise bad_call("bad-argument", f"a job must be a path or a dict, not {shown(source)}")
    values = _values(document, places)
    folder = os.path.dirname(places.file or "")
    model = _model({k: values.pop(k) for k in TABLES["model"] if k in values}, folder, places)
    _require(values, places, "sequence", "batch", "topology", "memory")
    values["topology"] = _topology(values["topology"], folder, places)
    choices = {key: _several(values[key]) for key in (*DEGREES, "zero") if key in values}
    values.update({key: options[0] for key, options in choices.items()})
    job = Job(model, **values)
    with places.blaming("nodes"):
        if job.gpus > MAX_RANKS:
            raise Mistake(f"makes {job.gpus:,} GPUs, but msl plans for at most {MAX_RANKS:,}")
    with places.blaming("etp"):
        if not model.experts and max(choices.get("etp", (1,))) > 1:
            raise Mistake("splits experts, but the model has none")
    named = job.target if target is None else target
    runtime = default_target(job.topology) if named is None else target_named(named)
    return JobFile(job._replace(target=runtime.name if runtime else None), choices, places)


def _lowered_flag(match: re.Match[str]) -> str:
    key, _, value = match[0].partition("=")
    return f"{key}={value.lower()}"


def _plain(key: object) -> str:
    return str(key).lower().replace("-", "_")


def _several(value: int | tuple[int, ...]) -> tuple[int, ...]:
    return value if isinstance(value, tuple) else (value,)


def _values(document: Mapping[str, Any], places: Places) -> dict[str, Any]:
    """The checked values of all tables together."""
    tables = _plain_keys(document, places, None)
    with places.blaming("version"):
        check_version(tables.pop("version", None), VERSION, "job file")
    values = {}
    for name, table in tables.items():
        with places.blaming(name, ""):
            if name not in TABLES:
                _refuse_key(name, None)
            if not isinstance(table, Mapping):
                raise Mistake(f"has {shown(table)}, but it must be a table: write [{name}]")
        for key, value in _plain_keys(table, places, name).items():
            with places.blaming(key, name):
                if key not in TABLES[name]:
                    _refuse_key(key, name)
                values[key] = TABLES[name][key](value)
    return values


def _plain_keys(table: Mapping[str, Any], places: Places, name: str | None) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for key, value in table.items():
        if _plain(key) in plain:
            with places.blaming(key, name):
                raise Mistake("is given twice; letter case does not tell keys apart")
        plain[_plain(key)] = value
    return plain


def _refuse_key(key: str, table: str | None) -> None:
    if key in TABLE_OF:
        raise Mistake(f"belongs in [{TABLE_OF[key]}]")
    others = OTHER_NAMES | {name: own for own in reversed(SPELLINGS) for name in SPELLINGS[own]}
    if key == "edp":
        raise Mistake("is not a key: it is the ranks divided by etp, ep and pp")
    short = re.sub("_model(?=_parallel)|_(size|degree)$", "", key)
    if own := others.get(key) or others.get(short):
        where = "" if TABLE_OF[own] == table else f" in [{TABLE_OF[own]}]"
        raise Mistake(f"is not a key here; did you mean {own!r}{where}?")
    known_key(key, TABLES[table] if table else ("version", *TABLES))


def _require(values: Mapping[str, Any], places: Places, *keys: str, config: str = "") -> None:
    for key in keys:
        if key not in values:
            with places.blaming(key):
                also = f", and {config} has no {SPELLINGS[key][0]}" if config else ""
                raise Mistake(f"is missing from [{TABLE_OF[key]}]{also}; it is {REQUIRED[key]}")


def _model(own: dict[str, Any], folder: str, places: Places) -> Model:
    figures, config = own, own.pop("config", "")
    if config:
        config = os.path.join(folder, os.path.expanduser(config))
        config = os.path.join(config, "config.json") if os.path.isdir(config) else config
        with places.blaming("config"):
            if not os.path.isfile(config):
                where = "paths start at the job file, and no model is downloaded"
                raise Mistake(f"names {config}, which is no file; {where}")
        figures = read_config(config, bad_job, "experts" in own) | own
    _require(figures, places, "layers", "width", "heads", "vocabulary", config=config)
    layers, width, heads = figures["layers"], figures["width"], figures["heads"]
    with places.blaming("heads"):
        if "head_width" not in figures and width % heads:
            raise Mistake(f"is {heads}, which does not divide width {width}; give head_width")
    with places.blaming("kv_heads"):
        if heads % (kv_heads := figures.setdefault("kv_heads", heads)):
            raise Mistake(f"is {kv_heads}, which does not divide the {heads} heads")
    head_width = figures.setdefault("head_width", width // heads)
    figures.setdefault("attention_parameters", 2 * width * (heads + kv_heads) * head_width)
    with places.blaming("dense_layers"):
        if max(own.get("dense_layers", ()), default=0) >= layers:
            raise Mistake(f"goes beyond the {plural(layers, 'layer')}, which count from 0")
    dense = frozenset(n for n in figures.get("dense_layers", ()) if n < layers)
    if not figures.get("experts"):
        for key in EXPERT_KEYS:
            with places.blaming(key):
                if own.get(key):
                    raise Mistake("describes experts, but 'experts' does not give their number")
        _require(figures, places, "ffn_width", config=config)
        return Model(**{key: value for key, value in figures.items() if key not in EXPERT_KEYS})
    if not dense and "expert_width" in figures:
        figures.setdefault("ffn_width", figures["expert_width"])
    _require(figures, places, "top_k", "ffn_width", config=config)
    with places.blaming("top_k"):
        if figures["top_k"] > figures["experts"]:
            raise Mistake(f"is more than the {plural(figures['experts'], 'expert')}")
    figures.setdefault("expert_width", figures["ffn_width"])
    return Model(**figures)._replace(dense_layers=dense)


def _topology(name: str, folder: str, places: Places) -> Topology:
    path = os.path.join(folder or os.curdir, os.path.expanduser(name))
    try:
        if os.path.isfile(path) and name not in (built_in_name(name), "-"):
            return load_topology(os.path.normpath(path))
        if name == "-" or (os.path.exists(name) and not built_in_name(name)):
            raise bad_job(f"'topology' names {path}, which is no file", None)
        return load_topology(name)
    except MslError as error:
        first, *others = error.diagnostics
        if first.site is None or not first.site.file.endswith(os.path.basename(path)):
            first = first._replace(site=places.site("topology"), quotes_source=False)
        raise ArgumentError(first, *others) from None
