"""Small changes to a good file's text. Most break it; the interpreter says which."""

import random
import re
from collections.abc import Callable

STEP = re.compile(r"<step [^>]*/>")
_MARKUP = (
    *(b"<!--  -->", b"<!--a=b-->", b"<!---->", b"<x/>", b"<x>", b"</x>", b"</tb>", b"<?p?>"),
    *(b' a="b"', b"&amp;", b"\xef\xbb\xbf"),
)


def attribute(tag: str, name: str) -> str:
    match = re.search(rf' {name}="([^"]*)"', tag)
    assert match, f"{tag} has no {name}"
    return match[1]


def with_attributes(tag: str, **values: object) -> str:
    for name, value in values.items():
        tag = re.sub(rf' {name}="[^"]*"', f' {name}="{value}"', tag, count=1)
    return tag


def _change_one_step(
    xml: str, rng: random.Random, eligible: Callable[[str], bool], change: Callable[[str], str]
) -> str:
    steps = [match for match in STEP.finditer(xml) if eligible(match[0])]
    if not steps:
        return xml
    step = rng.choice(steps)
    return xml[: step.start()] + change(step[0]) + xml[step.end() :]


def _waits(step: str) -> bool:
    return attribute(step, "depid") != "-1"


def _is_real(step: str) -> bool:
    return attribute(step, "type") != "nop"


def drop_wait(xml: str, rng: random.Random) -> str:
    return _change_one_step(xml, rng, _waits, lambda s: with_attributes(s, depid=-1, deps=-1))


def shift_wait(xml: str, rng: random.Random) -> str:
    def shifted(step: str) -> str:
        return with_attributes(
            step, deps=max(0, int(attribute(step, "deps")) + rng.choice((-1, 1)))
        )

    return _change_one_step(xml, rng, _waits, shifted)


def flip_publication(xml: str, rng: random.Random) -> str:
    def flipped(step: str) -> str:
        return with_attributes(step, hasdep=1 - int(attribute(step, "hasdep")))

    return _change_one_step(xml, rng, _is_real, flipped)


def shift_offset(xml: str, rng: random.Random) -> str:
    name = rng.choice(("srcoff", "dstoff", "cnt"))

    def shifted(step: str) -> str:
        return with_attributes(step, **{name: int(attribute(step, name)) + rng.choice((-1, 1))})

    return _change_one_step(xml, rng, _is_real, shifted)


def change_buffer(xml: str, rng: random.Random) -> str:
    change = {rng.choice(("srcbuf", "dstbuf")): rng.choice("ios")}
    return _change_one_step(xml, rng, _is_real, lambda step: with_attributes(step, **change))


def change_type(xml: str, rng: random.Random) -> str:
    others = {
        "r": ["rrc"],
        "rrc": ["r"],
        "rcs": ["rrs", "rrcs"],
        "rrs": ["rcs", "rrcs"],
        "rrcs": ["rrs", "rcs"],
        "cpy": ["re"],
        "re": ["cpy"],
        "s": ["cpy"],
    }
    return _change_one_step(
        xml,
        rng,
        _is_real,
        lambda s: with_attributes(s, type=rng.choice(others[attribute(s, "type")])),
    )


def swap_steps(xml: str, rng: random.Random) -> str:
    """Swaps neighbours in a threadblock, such as two sends, or a send and a receive."""
    pairs = list(re.finditer(r"(?=(<step [^>]*/>)(\s*)(<step [^>]*/>))", xml))
    if not pairs:
        return xml
    pair = rng.choice(pairs)
    first, gap, second = pair.groups()
    swapped = with_attributes(second, s=attribute(first, "s")) + gap
    swapped += with_attributes(first, s=attribute(second, "s"))
    return xml[: pair.start(1)] + swapped + xml[pair.end(3) :]


def change_header(xml: str, rng: random.Random) -> str:
    changes: list[dict[str, object]] = [
        {"proto": "Simple"},
        {"inplace": 1},
        {"maxBytes": 1 << rng.randint(16, 34)},
    ]
    return with_attributes(xml, **rng.choice(changes))


MUTATIONS = (
    drop_wait,
    shift_wait,
    flip_publication,
    shift_offset,
    change_buffer,
    change_type,
    swap_steps,
    change_header,
)


def damage_text(data: bytes, rng: random.Random) -> bytes:
    """One edit of the kind that editors, shells and broken transfers make."""
    place = rng.randrange(len(data) + 1)
    if rng.random() < 0.7:  # next to markup is where it matters
        marks = [match.start() for match in re.finditer(rb'[<>"=/ ]', data)] or [0]
        place = rng.choice(marks) + rng.randint(0, 1)
    snippets = [
        *(bytes([byte]) for byte in b" \t\n\r<>/=\"'&-!?019x\x00\xff"),
        *_MARKUP,
        b"9" * rng.choice((5, 10, 20, 300)),
    ]
    edit = rng.choice(("insert", "insert", "replace", "delete", "repeat", "cut"))
    length = rng.choice((1, 1, 2, 8, 120))
    return {
        "insert": data[:place] + rng.choice(snippets) + data[place:],
        "replace": data[:place] + rng.choice(snippets) + data[place + 1 :],
        "delete": data[:place] + data[place + length :],
        "repeat": data[: place + length] + data[place:],
        "cut": data[:place],
    }[edit]
