import random

import pytest

from msl import compile_program, load_program
from msl.backends.msccl.xml import builder
from msl.backends.msccl.xml.builder import DocumentBuilder
from msl.backends.msccl.xml.reader import read_xml

ODD = [
    ('cnt="1"', 'cnt="010"'),
    ('cnt="1"', 'cnt="-0"'),
    ('deps="-1"', 'deps="4294967295"'),
    ('deps="-1"', 'deps="-999999999"'),
    ('hasdep="0"', 'hasdep="120000034"'),
    *(('type="s"', f'type="{kind}"') for kind in ("rcs", "rrs", "rrc", "rrcs", "cpy")),
    ("<step", "<!-- x --><step"),
    ("/>", " />"),
    ("\n", "\n\n"),
    ("\n", ""),
    ("<tb ", "<tb\n "),
    ('chan="0"', 'chan="00"'),
    ("<tb ", '<tb id="1" send="-1" recv="-1" chan="12">\n</tb>\n<tb '),
    ("<tb ", '<tb id="1" send="-1" recv="-1" chan="12"></tb><tb '),
    ("<tb ", '<tb note="a\nb" '),
    ("<tb ", "<x>\n<step/></x><tb "),
]


INCOMPLETE = [
    ('<step s="2" ', "<step "),
    (' chan="0"', ""),
    ('type="s"', 'type="nop"'),
    ('\n    <tb id="0"', '<copy i_off="0" o_off="0"/>\n    <tb id="0"'),
]


def contents(xml, for_repair):
    document = read_xml(xml.encode(), "file.xml", for_repair)
    schedule = document.schedule
    columns = [*vars(schedule.steps).values(), *vars(schedule.blocks).values()]
    columns += [schedule.sites.line_of_statement, schedule.block_lines, document.step_numbers]
    return [column.tolist() for column in columns], document.remarks


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(("usual", "odd"), ODD + INCOMPLETE)
def test_steps_read_in_bulk_equal_those_read_one_by_one(monkeypatch, usual, odd, line_end):
    xml = compile_program(load_program("allreduce_allpairs", ["--ranks", "3"])).xml
    first, *parts = xml.split(usual)
    rng = random.Random(odd)
    xml = first + "".join(rng.choice([usual, usual, odd]) + part for part in parts)
    xml = xml.replace("\n", line_end)
    monkeypatch.setattr(builder, "_MAX_UNREAD_STEPS", 5)
    for_repair = (usual, odd) in INCOMPLETE
    in_bulk = contents(xml, for_repair)
    monkeypatch.setattr(DocumentBuilder, "take_steps", lambda self, text, *place: place)
    assert in_bulk == contents(xml, for_repair)


def test_only_the_first_threadblock_of_a_rank_is_read_on_its_own(monkeypatch):
    xml = compile_program(load_program("allreduce_allpairs", ["--ranks", "3"])).xml
    alone, attributes = [], builder._BLOCK
    monkeypatch.setattr(builder, "_BLOCK", lambda tag: alone.append(tag["id"]) or attributes(tag))
    assert len(read_xml(xml.encode(), "file.xml").schedule.blocks) == xml.count("<tb ") > 3
    assert alone == ["0"] * 3


def test_every_step_that_msl_writes_is_read_in_bulk(monkeypatch):
    xml = compile_program(load_program("allreduce_allpairs", ["--ranks", "3"])).xml
    monkeypatch.delattr(builder, "_STEP_WORDS")
    assert len(read_xml(xml.encode(), "file.xml").schedule.steps) == xml.count("<step")
