"""Looks up settings in a Hugging Face `config.json`, under any of the keys that spell them.

What the file leaves out comes from its family's entry in families.toml. The reader keeps track of
the keys that it used and the defaults that it guessed, so that the rest can be named to the user.
"""

import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from typing import Any

from msl.diagnostics import Diagnostic, Site, file_error, plural
from msl.planner.schema import ERROR_CODE, MAX_COUNT, MAX_LAYERS
from msl.support.inputs import line_at, read_text
from msl.support.toml import BadValue, as_toml, check_boolean, check_integer, must_be, path_text

_TEXT_MODEL_KEYS = "thinker_config", "text_config", "llm_config", "language_config"
_SECTIONS = "attn_config", "ffn_config", "linear_attn_config"
"""Objects whose keys are read as `section.key`."""

_OTHER_MODEL = re.compile(r"(vision|visual|audio|speech|talker|vq)\w*config")
_SUGGESTS_SIZE = re.compile(
    r"size|dim|rank|width|expert|layer|block|head|moe|mlp|ffn|_ff$|mamba|ssm|conv|gat(e|ing)|"
    r"shar(e|ing)|latent|lora|linear|hybrid|pattern|interval|period|vocab|embed|encoder|cross_att|"
    r"^hc_|^n_"
)
_LEAVES_SIZE_ALONE = re.compile(
    r"bias|norm|_ln_|drop|eps|token|rope|rotary|window|chunk|scal(e|ing)|init|cache|"
    r"(?<!dim_)(?<!ffn_)multiplier|alpha|beta|_min$|_max$|eigval|mambapy|model_base|"
    r"_act$|_act_|activation|max_|n_ctx|n_positions|_group$|topk_|index_topk|kernels|fp32|fusion|"
    r"fused|parallel|ep_size|quantiz|limit|overlap|summary_|_loss|dtype|_impl|mtp_|"
    r"position_embedding_type|global_att\w+_every|attention_layers$|block_size|_router_|"
    r"auto_map|task_specific|_name"
)


@cache
def _tables() -> dict[str, Any]:
    text = files("msl.planner").joinpath("families.toml").read_text(encoding="utf-8")
    return tomllib.loads(text)


def spellings() -> Mapping[str, list[str]]:
    """For each setting, the keys that spell it, in the order of precedence."""
    table: Mapping[str, list[str]] = _tables()["spellings"]
    return table


def family_named(model_type: str) -> dict[str, Any] | None:
    """The family's defaults, or None if it is not known."""
    family: dict[str, Any] | None = _tables()["families"].get(model_type)
    if family and "like" in family:
        return (family_named(family["like"]) or {}) | family
    return family


class Config:
    """The text model's part of a config.json.

    `overrides` are the job's own [model] keys. They replace the settings of the same names.
    """

    def __init__(self, file: str, overrides: Mapping[str, Any]) -> None:
        self.file = file
        self.overrides = overrides
        self._text = read_text(file, "a config.json", ERROR_CODE)
        self._start = 0
        self.outer: dict[str, Any] = {}
        """The keys around a nested text model."""
        self._table = self._text_model(_parsed(self._text, file))
        self.model_type = str(self._table.get("model_type") or self.outer.get("model_type") or "")
        family = family_named(self.model_type.lower())
        self.is_known = family is not None
        self._defaults = family or {}
        self._spellings = {**spellings(), **self._defaults.get("spellings", {})}
        self._used: set[str] = set()
        self._last_key = ""
        self._warnings: dict[str, Diagnostic] = {}
        self._per_layer: dict[int, dict[str, Any]] = {}
        with self.checking():
            self._per_layer = _by_layer(self.get("per_layer") or {})

    def _text_model(self, table: dict[str, Any]) -> dict[str, Any]:
        for key in _TEXT_MODEL_KEYS:
            if isinstance(inner := table.get(key), dict):
                self.outer |= table
                self._start = max(self._start, self._text.find(f'"{key}"', self._start))
                table = inner
        for section in _SECTIONS:
            if isinstance(table.get(section), dict):
                table |= {f"{section}.{key}": value for key, value in table.pop(section).items()}
        return table

    def has(self, setting: str) -> bool:
        """Whether the file itself gives the setting."""
        return any(self._table.get(key) is not None for key in self._spellings.get(setting, ()))

    def key_of(self, setting: str) -> str:
        """The key that gives the setting in the file, or else its usual spelling."""
        keys: list[str] = self._spellings[setting]
        return next((key for key in keys if self._table.get(key) is not None), keys[0])

    def get(self, setting: str) -> Any:
        """The setting's value, or None. A null in the file cancels the family's default."""
        keys = self._spellings.get(setting, ())
        if setting in self.overrides:
            self._used.update(keys)
            return self.overrides[setting]
        if not any(key in self._table for key in keys):
            return self._defaults.get(setting)
        self._last_key = self.key_of(setting)
        value = self._table.get(self._last_key)
        self._used.update(key for key in keys if self._table.get(key) == value)
        return value

    def dismiss(self, *settings: str) -> None:
        """Says that the model does not depend on these settings, so they are not unread."""
        self._used.update(key for setting in settings for key in self._spellings[setting])

    def number(self, setting: str, layer: int = 0) -> int:
        """The setting's value in a layer, or 0 if it has none. A list has one for each layer."""
        value = self.get(setting)
        if setting not in self.overrides:
            own = self._per_layer.get(layer, {})
            if key := next((key for key in self._spellings.get(setting, ()) if key in own), None):
                self._used.add(f"per_layer_config.{key}")
                value = own[key]
        if isinstance(value, list):
            value = item_for(value, layer)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        return 0 if value in (None, "auto") else check_integer(value, 0, MAX_COUNT)

    def required(self, setting: str, layer: int = 0) -> int:
        """As `number`, for a setting without which the model cannot be built."""
        if not (value := self.number(setting, layer)):
            self._last_key = self.key_of(setting)
            raise BadValue(f"must be at least 1 in a {self.model_type} model")
        return value

    def factor(self, setting: str) -> float:
        """A setting that multiplies a width, or 0 if it has no value."""
        value = self.get(setting) or 0
        if type(value) not in (int, float) or not 0 <= value <= 1024:
            raise must_be("a number from 0 to 1,024", value)
        return float(value)

    def flag(self, setting: str) -> bool:
        return check_boolean(self.get(setting) or False)

    def items(self, setting: str) -> list[Any] | None:
        """A setting that is a list, or None if it has no value."""
        value = self.get(setting)
        if value is not None and not isinstance(value, list):
            raise must_be("a list", value)
        return value

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Turns a BadValue into an error at the key that was read last."""
        try:
            yield
        except BadValue as bad:
            message = f"{path_text((*self._last_key.split('.'), *bad.path))} {bad.problem}"
            raise file_error(ERROR_CODE, message, self.file, self._line(self._last_key)) from None

    def reject(self, key: str, problem: str) -> BadValue:
        self._last_key = key
        return BadValue(problem)

    def warn(self, code: str, key: str, message: str, *details: str) -> None:
        site = Site(self.file, self._line(key))
        found = Diagnostic(code, message, site, details, severity="warning", quotes_source=False)
        self._warnings.setdefault(message, found)

    def unread_keys(self) -> list[str]:
        """The keys that were not used, although their names suggest that they change the size."""
        table = self._table | {
            f"per_layer_config.{key}": value
            for own in self._per_layer.values()
            for key, value in own.items()
        }
        if not any(map(_OTHER_MODEL.fullmatch, self.outer)):  # else they describe those models
            nested = {*_TEXT_MODEL_KEYS, *self._table}
            table |= {key: value for key, value in self.outer.items() if key not in nested}
        ignored = {
            *self._used,
            *(["tie_word_embeddings"] if self.outer else []),
            *self._defaults.get("ignored", ()),
        }
        return [
            key
            for key, value in table.items()
            if value
            and key not in ignored
            and _SUGGESTS_SIZE.search(name := key.rpartition(".")[2].lower())
            and not (_LEAVES_SIZE_ALONE.search(name) or _OTHER_MODEL.fullmatch(name))
        ]

    def warnings(self) -> list[Diagnostic]:
        """What was guessed, not read or not counted. Call it once the model has been read."""
        if unread := self.unread_keys():
            message = f"msl does not read {_listed(unread)}, so the model's size may be wrong"
            advice = "check the count of parameters; the job's [model] can correct the dimensions"
            self.warn("model-unread", unread[0], message, advice)
        keys = self.outer | self._table
        if others := [key for key in keys if _OTHER_MODEL.fullmatch(key) and keys[key]]:
            message = f"only the text model is counted, and not that of {_listed(others)}"
            self.warn("model-unread", others[0], message)
        return list(self._warnings.values())

    def _line(self, key: str) -> int:
        quoted = f'"{key.rpartition(".")[2]}"'
        offset = self._text.find(quoted, self._start)
        offset = self._text.find(quoted) if offset < 0 else offset
        return line_at(self._text, offset) if key and offset >= 0 else 0


def item_for(values: list[Any], layer: int) -> Any:
    """A layer's item in a list that has one for each layer."""
    if layer >= len(values):
        raise BadValue(f"describes {plural(len(values), 'layer')}, but the model has more")
    return values[layer]


def _parsed(text: str, file: str) -> dict[str, Any]:
    try:
        table = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        line = getattr(error, "lineno", 0)
        raise file_error(ERROR_CODE, f"this file is not valid JSON: {cause}", file, line) from None
    if not isinstance(table, dict):
        raise file_error(ERROR_CODE, "this is not a model's config.json: it holds no object", file)
    return table


def _by_layer(table: Any) -> dict[int, dict[str, Any]]:
    if not isinstance(table, dict) or not all(
        re.fullmatch("[0-9]{1,4}", key) and isinstance(own, dict) for key, own in table.items()
    ):
        raise must_be(f"an object of objects, keyed by layer numbers below {MAX_LAYERS:,}", table)
    return {int(key): own for key, own in table.items()}


def _listed(keys: list[str], shown: int = 20) -> str:
    names = ", ".join(
        key if re.fullmatch(r"[\w.]{1,60}", key) else as_toml(key) for key in keys[:shown]
    )
    return names if len(keys) <= shown else f"{names} and {len(keys) - shown:,} more keys"
