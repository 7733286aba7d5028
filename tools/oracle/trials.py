"""Randomized trials of msl against the interpreter, for the tests and for tools/fuzz.py.

Each takes a random generator and a folder, asserts what must hold, and returns words to tally.
"""

import random
from pathlib import Path

from msl import MslError, compile_program, repair_file, verify_file
from msl.backends.msccl.executable import MscclExecutable
from msl.loader.sources import load_executable
from tools.oracle.programs import ROOTED, Case, random_program
from tools.oracle.xml_interpreter import Expected, explain
from tools.oracle.xml_mutations import MUTATIONS, damage_text

KIND_OF_CODE = {"unmatched": "deadlock", "wrong-result": "result"}
# After one of these, msl and the interpreter may differ in how much else they still look for.
BLOCKING = {"load", "deadlock"}


def fault_kinds(path: Path, target: str, max_bytes: int | None = None) -> set[str]:
    """The kinds of fault that msl finds, in the interpreter's words."""
    findings = verify_file(path, target=target, max_bytes=max_bytes).findings[target]
    return {KIND_OF_CODE.get(f.code, f.code) for f in findings if f.is_fault}


def program_trial(rng: random.Random, folder: Path, max_ranks: int = 16) -> list[str]:
    """A correct program compiles for each target, to a file that the interpreter finds sound."""
    case = random_program(rng, max_ranks)
    outcomes = []
    is_automatic = "sendtb" not in case.body and "recvtb" not in case.body
    for target in case.targets:
        try:
            compiled = compile_program(case.program, target=target)
        except MslError as error:
            raise AssertionError(f"{target} rejected it:\n{error}\n{case.script()}") from error
        found = explain(
            compiled.xml,
            target,
            root=case.root,
            expected=case.expected,
            seed=rng.getrandbits(16),
            runs=1,
            every_size=is_automatic,
            ll_send_rule=True,
        )
        assert not found, f"on {target}: {found}\n{case.script()}"
        outcomes += [target, *(f"{target} {warning.code}" for warning in compiled.warnings)]
    return outcomes


def mutation_trial(rng: random.Random, folder: Path, max_ranks: int = 6) -> list[str]:
    """On a changed file the verifier agrees with the interpreter, and a repair is sound."""
    case = random_program(rng, max_ranks, shape=rng.choice(("plain", "plain", "crowded")))
    target, path = rng.choice(case.targets), folder / "mutant.xml"
    good = compile_program(case.program, target=target).xml
    outcomes = []
    for mutate in MUTATIONS:
        xml = mutate(good, rng)
        path.write_text(xml)
        ours = fault_kinds(path, target)
        root = case.root if ours else inferred_root(path, target)
        found = explain(xml, target, root=root, expected=_known(case, xml), runs=1)
        theirs = {kind for kind, _ in found}
        context = f"{mutate.__name__} on {target}: {ours} against {found}\n{xml}"
        assert bool(ours) == bool(theirs), context
        is_blocked = ours & BLOCKING and theirs & BLOCKING
        assert ours == theirs or is_blocked or _root_is_ambiguous(case, ours), context
        outcomes.append(f"{mutate.__name__} {'faulty' if ours else 'sound'}")
        if xml != good or mutate is MUTATIONS[0]:
            outcomes.append(_repair(case, path, rng.choice(case.targets), is_sound=not ours))
    return outcomes


def text_trial(rng: random.Random, folder: Path) -> list[str]:
    """Damaged text gives a report or a one-line error, never a crash."""
    case = random_program(rng, 3, shape="plain")
    good = compile_program(case.program).xml.encode()
    path = folder / "text.xml"
    outcomes = []
    for _ in range(20):
        data = good
        for _ in range(rng.choice((1, 1, 2, 5))):
            data = damage_text(data, rng)
        path.write_bytes(data)
        try:
            is_sound = bool(verify_file(path).sound_on)
        except MslError as error:
            assert len(str(error).splitlines()) == 1, f"{error}\n{data!r}"
            outcomes.append(error.code)
            continue
        try:
            repair_file(path)
        except MslError as error:
            assert error.code != "compiler-bug", f"{error}\n{data!r}"
        outcomes.append("sound" if is_sound else "faulty")
    return outcomes


def _known(case: Case, xml: str) -> Expected | None:
    """The XML does not say what a custom collective computes, so the interpreter is not told."""
    return None if _is_custom(xml) else case.expected


def _is_custom(xml: str) -> bool:
    return 'coll="custom"' in xml or 'coll="alltoallv"' in xml


def inferred_root(path: Path, target: str) -> int:
    """The root that msl infers for a sound file, or 0 if its collective has none.

    The XML names no root, and a changed file may still be right for another one.
    """
    executable = load_executable(path, target)
    assert isinstance(executable, MscclExecutable)
    collective = executable.verifier.collective(executable.target)
    return collective.root if collective and collective.root is not None else 0


def _root_is_ambiguous(case: Case, kinds: set[str]) -> bool:
    """msl infers the root or the peers from the data, which in a faulty file may mislead it."""
    return bool(kinds) and case.collective in (*ROOTED, "SendRecv")


def _repair(case: Case, path: Path, target: str, is_sound: bool) -> str:
    was_custom = _is_custom(path.read_text())
    try:
        xml = repair_file(path, target=target).xml
    except MslError as error:
        allowed = error.code == "unsupported" or (not is_sound and error.code != "compiler-bug")
        assert allowed, f"repair for {target} failed: {error}\n{path.read_text()}"
        return "repair rejected"
    # A changed custom file is repaired to whatever it now computes.
    expected = None if was_custom else case.expected
    (repaired := path.with_name("repaired.xml")).write_text(xml)
    root = inferred_root(repaired, target)
    found = explain(xml, target, root=root, expected=expected, runs=1, ll_send_rule=True)
    assert not found, f"repair for {target}: {found}\n{path.read_text()}"
    return "repaired"
