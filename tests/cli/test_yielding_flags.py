"""A flag that mslc has gained stays the algorithm's, if the algorithm has one of that name."""

import pytest

BUILD = """
from msl import *
def build(name):
    with Program(str(name), fully_connected(2), AllReduce(2, inplace=True), 2) as program:
        chunk(0, Buffer.input, 0).reduce(chunk(1, Buffer.input, 0)).copy(1)
    return program
"""
PARSER = "import argparse\nparser = argparse.ArgumentParser()\n"
OWNERS = {
    "function": "@algorithm\ndef f(max_channels: int = 9):\n    return build(max_channels)",
    "argparse": PARSER
    + "parser.add_argument('--max-channels')\nbuild(parser.parse_args().max_channels)",
    "abbreviation": PARSER
    + "parser.add_argument('--max-channels-a-rank', dest='n')\nbuild(parser.parse_args().n)",
    "second parser": PARSER
    + "_, rest = argparse.ArgumentParser().parse_known_args()\n"
    + "parser.add_argument('--max-channels')\nbuild(parser.parse_args(rest).max_channels)",
    "known": PARSER
    + "parser.add_argument('--max-channels')\nbuild(parser.parse_known_args()[0].max_channels)",
    "leftovers": PARSER + "build(parser.parse_known_args()[1][1])",
    "argv": "import sys\nbuild(sys.argv[2])",
}
OTHERS = {
    "function": "@algorithm\ndef f(ranks: int = 2):\n    return build(ranks)",
    "argparse": PARSER + "parser.add_argument('n', nargs='?')\nbuild(parser.parse_args().n)",
    "bare": "build('bare')",
}


@pytest.mark.parametrize("kind", OWNERS)
def test_the_algorithm_keeps_its_own_flag(mslc, script, kind):
    outcome = mslc("compile", script(BUILD + OWNERS[kind]), "--max-channels", "1")
    assert (outcome.header["name"], outcome.header["nchannels"]) == ("1", "2")
    assert outcome.codes("warning") == (["shared-flag"] if kind in ("argv", "leftovers") else [])


@pytest.mark.parametrize("kind", OTHERS)
def test_otherwise_the_flag_is_mslcs(mslc, script, kind):
    name = script(BUILD + OTHERS[kind])
    assert "--max-channels is 1" in mslc("compile", name, "--max-channels", "1").err
    fitting = mslc("compile", name, "--max-channels=2", "--keep-protocol")
    assert (fitting.status, fitting.codes("warning")) == (0, [])
    assert mslc("compile", name, "--max-channels", "none").status == 2


def test_before_the_algorithm_it_is_always_mslcs(mslc, script):
    name = script(BUILD + OWNERS["function"])
    assert "--max-channels is 1" in mslc("compile", "--max-channels", "1", name).err
    assert mslc("compile", "--max-channels", "2", name, "--max-channels", "1").header["name"] == "1"


def test_the_flag_also_reaches_xml_that_a_script_saves_itself(mslc, script, workdir):
    text = """
    import argparse
    from msccl.language import *
    from msccl.language.collectives import AllGather
    from msccl.topologies import fully_connected
    argparse.ArgumentParser().parse_args()
    with MSCCLProgram("own", fully_connected(2), AllGather(2, 1, True), 1) as program:
        for rank in 0, 1:
            chunk(rank, Buffer.input, 0).copy(1 - rank, Buffer.output, rank, ch=rank)
    open("own.xml", "w").write(ir_to_xml(program.lower()))
    """
    for flags, channels in ([], 2), (["--max-channels", "1"], 1):
        assert mslc("compile", script(text), *flags).header["nchannels"] == str(channels)
        assert f'nchannels="{channels}"' in (workdir / "own.xml").read_text()
