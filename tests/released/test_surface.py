"""Today's code keeps the surface of the last release, as tools/pin_surface.py stored it."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import pytest

from tools import pin_surface

ROOT = Path(__file__).resolve().parents[2]
RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text(encoding="utf-8"))

# Defaults that were changed on purpose: the new one, and why callers lose nothing.
CHANGED_DEFAULTS = {
    ("msl.tuner.tune", "target"): (
        "None",
        "It follows the machine, since the old default wrote bundles that some GPUs cannot run.",
    ),
}
POSITIONAL = "positional_only", "positional_or_keyword"
WIDER_COUNTS = {"+": "*"}
"""For a number of values, as argparse writes it, the one that takes all the same command lines."""
VARIADIC = "var_positional", "var_keyword"


def name_breaks(released, today):
    """What could stop a program that was written against the `released` names."""
    for path, old in released.items():
        new = today.get(path)
        if new is None or new["kind"] != old["kind"]:
            yield f"{path}: the {old['kind']} is gone"
            continue
        for base in set(old.get("bases", [])) - set(new.get("bases", [])):
            yield f"{path}: is no longer a {base}"
        # Even a new last field breaks a program that unpacks the tuple.
        if "fields" in old and new.get("fields") != old["fields"]:
            yield f"{path}: the fields are no longer {old['fields']}"
        if "parameters" in old:
            yield from parameter_breaks(path, old["parameters"], new.get("parameters", []))


def parameter_breaks(path, released, today):
    by_name = {name: (place, kind, default) for place, (name, kind, default) in enumerate(today)}
    for place, (name, kind, default) in enumerate(released):
        if kind in VARIADIC:
            if all(new_kind != kind for _, new_kind, _ in today):
                yield f"{path}: {name} is gone"
            continue
        if name not in by_name:
            yield f"{path}: {name} is gone"
            continue
        new_place, new_kind, new_default = by_name.pop(name)
        if new_kind not in (kind, "positional_or_keyword"):
            yield f"{path}: {name} is now {new_kind}"
        elif kind in POSITIONAL and new_place != place:
            yield f"{path}: {name} has moved"
        expected, _ = CHANGED_DEFAULTS.get((path, name), (default, ""))
        if expected is not None and new_default != expected:
            yield f"{path}: {name} no longer defaults to {expected}"
    for name, (_, kind, default) in by_name.items():
        if default is None and kind not in VARIADIC:
            yield f"{path}: {name} is new and required"


def flag_breaks(released, today):
    for flag, old in released.items():
        new = today.get(flag)
        if new is None:
            yield f"{flag} is gone"
        elif new["values"] not in (old["values"], WIDER_COUNTS.get(old["values"])):
            yield f"{flag} takes another number of values"
        elif new["choices"] and not (old["choices"] and {*old["choices"]} <= {*new["choices"]}):
            yield f"{flag} has lost choices"
    commands = {flag.split()[0] for flag in released}
    for flag, new in today.items():
        was_required = flag in released and released[flag]["required"]
        if new["required"] and not was_required and flag.split()[0] in commands:
            yield f"{flag} is now required"


def codes_missing_from(files, quote, codes):
    text = "".join(file.read_text(encoding="utf-8") for file in files)
    return sorted(set(codes) - set(re.findall(f"(?={quote}([a-z-]+){quote})", text)))


def test_names_and_signatures_are_kept():
    assert list(name_breaks(RELEASED["names"], pin_surface.describe_names())) == []


def test_flags_are_kept():
    assert list(flag_breaks(RELEASED["flags"], pin_surface.describe_flags())) == []


@pytest.mark.parametrize("command", RELEASED["json"])
def test_json_keys_are_kept(command, workdir):
    if command.startswith("run"):
        pytest.importorskip("torch")
    if command.startswith(("synth", "tune")):
        pytest.importorskip("scipy")
        pytest.importorskip("pysat")
    pin_surface.write_inputs()
    assert set(RELEASED["json"][command]) - set(pin_surface.json_keys(command)) == set()


def test_every_command_with_json_is_stored():
    with_json = {flag.split()[0] for flag in RELEASED["flags"] if flag.endswith(" --json")}
    assert {command.split()[0] for command in RELEASED["json"]} == with_json


@pytest.mark.parametrize(("files", "quote"), [("msl/**/*.py", '"'), ("docs/*.md", "`")])
def test_codes_are_still_in_the_source_and_the_manual(files, quote):
    codes = [*RELEASED["codes"], "made-up-code"]
    assert codes_missing_from(ROOT.glob(files), quote, codes) == ["made-up-code"]


def breaks_between(old, new):
    return list(name_breaks(pin_surface.describe("f", old), pin_surface.describe("f", new)))


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (lambda a, b=1, *, c=2: 0, []),
        (lambda a=0, b=1, d=3, c=2, *, e=4, **more: 0, []),
        (lambda a, b=1: 0, ["c is gone"]),
        (lambda x, b=1, *, c=2: 0, ["a is gone", "x is new and required"]),
        (lambda a, d=3, b=1, *, c=2: 0, ["b has moved"]),
        (lambda a, *, b=1, c=2: 0, ["b is now keyword_only"]),
        (lambda a, /, b=1, *, c=2: 0, ["a is now positional_only"]),
        (lambda a, b, *, c=2: 0, ["b no longer defaults to 1"]),
        (lambda a, b=1, *, c=3: 0, ["c no longer defaults to 2"]),
        (None, ["the function is gone"]),
    ],
)
def test_a_changed_signature_is_found(changed, expected):
    found = breaks_between(lambda a, b=1, *, c=2: 0, changed)
    assert found == [f"f: {text}" for text in expected]


def test_a_changed_class_is_found():
    class Old(NamedTuple):
        first: int
        second: int

    class Longer(NamedTuple):
        first: int
        second: int
        third: int = 0

    class Swapped(NamedTuple):
        second: int
        first: int

    class Plain:
        def __init__(self, first, second):
            self.first = first

    other_fields = "f: the fields are no longer ['first', 'second']"
    assert breaks_between(Old, Old) == []
    assert breaks_between(Old, Longer) == [other_fields]
    assert other_fields in breaks_between(Old, Swapped)
    found = breaks_between(Old, Plain)
    assert {"f: is no longer a tuple", "f.second: the attribute is gone"} <= set(found)
    assert "f.first: the attribute is gone" not in found


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"choices": ["msccl", "azure", "rccl", "other"]}, []),
        ({"choices": ["msccl", "azure"]}, ["verify --target has lost choices"]),
        ({"values": 0}, ["verify --target takes another number of values"]),
        ({"required": True}, ["verify --target is now required"]),
    ],
)
def test_a_changed_flag_is_found(change, expected):
    old = {"values": 1, "required": False, "choices": ["msccl", "azure", "rccl"]}
    released = {"verify --target": old}
    assert list(flag_breaks(released, {"verify --target": old | change})) == expected
    assert list(flag_breaks(released, {})) == ["verify --target is gone"]


def test_a_list_of_values_may_become_optional_but_not_required():
    some, any_number = ({"tune": {"values": v, "required": False, "choices": None}} for v in "+*")
    assert list(flag_breaks(some, any_number)) == []
    assert list(flag_breaks(any_number, some)) == ["tune takes another number of values"]


def test_key_paths_reach_nested_keys_and_hide_data():
    value = {"rows": [{"a": 1}, {"b": None}], "checksums": {"env.sh": "0"}}
    expected = [".checksums", ".checksums.*", ".rows", ".rows[].a", ".rows[].b"]
    assert pin_surface.key_paths(value) == expected
