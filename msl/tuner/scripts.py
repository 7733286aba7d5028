"""Candidates from the user's own scripts and XML files."""

import ast
import os
import re
import shlex
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from itertools import product
from math import inf
from pathlib import Path
from typing import Any

from msl.backends.registry import backend_of
from msl.backends.synthesizers.formats import is_synthesized
from msl.backends.target import Target
from msl.diagnostics import Diagnostic, MslError, Site, bad_call
from msl.lang import Program
from msl.library.names import library_names
from msl.loader.scripts import read_script
from msl.loader.sources import load_executable
from msl.pipeline import Compiled, Source
from msl.support.arguments import as_path
from msl.support.inputs import decode_text, is_schedule, read_bytes
from msl.tuner.bundle import Entry
from msl.tuner.calls import Calls
from msl.tuner.candidates import INSTANCES, CandidateRecipe, call_options, plan_variants
from msl.tuner.evaluate import EvaluationTask, Evaluator, safe_protocols, silenced
from msl.tuner.recipes import Options, Recipe
from msl.tuner.search import Score, Scores

_WIDTHS = "channels", "rings"
"""Parameters that are tried with several values, where a script has them."""


class Script:
    """A candidate of the user's: a file, with any arguments as they would follow `mslc compile`.

    A Program or a Compiled is taken as its XML.
    """

    def __init__(self, source: Source, target: Target) -> None:
        if isinstance(source, Program | Compiled):
            text = self._saved(source, target)
            self.name = Path(text).stem
        else:
            self.name = text = as_path(source, "a script", "a path, a Program or a Compiled")
        try:
            words = [text] if os.path.exists(text) else shlex.split(text)
        except ValueError as error:
            raise bad_call("bad-argument", f"cannot split {self.name!r}: {error}") from None
        if not words or not os.path.isfile(words[0]):
            hint = ["the library is searched anyway"] if {*words[:1]} & {*library_names()} else []
            problem = f"the script {self.name!r} is not a file"
            if words[1:]:
                problem += f", nor is its first word {words[0]!r}"
            raise bad_call("no-input", problem, *hint)
        self.path, self.arguments = os.path.abspath(words[0]), tuple(words[1:])
        self.is_xml = is_schedule(self.path)
        if self.is_xml and self.arguments:
            raise bad_call(
                "bad-argument", f"a compiled file takes no arguments, but got {words[1]}"
            )
        self._parameters = set() if self.is_xml else _algorithm_parameters(self.path)

    def _saved(self, source: Program | Compiled, target: Target) -> str:
        """A file that lasts as long as this object. Workers read it, and a bundle copies it."""
        loads_xml = backend_of(target.name).suffix == ".xml"
        executable = load_executable(source, preferred=target.name if loads_xml else None)
        folder = tempfile.mkdtemp()
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        name = re.sub(r"\W", "_", executable.name[:80]) or "program"
        path = Path(folder, name + backend_of(executable.target.name).suffix)
        path.write_text(executable.text(), encoding="utf-8")
        return str(path)

    def suited_calls(self, all_calls: Sequence[Calls]) -> list[Calls]:
        """The calls that are of its collective. Only this run of the script may print, or raise."""
        recipe = self._recipe(all_calls[0], ())
        if self.is_xml:
            signature = load_executable(self.path).signature
            name, ranks = signature.collective, signature.ranks
            recipe.build(0, max(all_calls[0].sizes[-1], signature.chunks))
        else:
            made = recipe.traced(0, all_calls[0].sizes[-1])[0].collective
            name, ranks = made.name, made.ranks
        wanted = all_calls[0].topology.ranks
        if suited := [calls for calls in all_calls if (calls.collective, wanted) == (name, ranks)]:
            return suited
        tuned = " and ".join(dict.fromkeys(calls.collective for calls in all_calls))
        problem = f"this is {name} on {ranks} ranks, but the tuning is for {tuned} on {wanted}"
        raise MslError(Diagnostic("unsuited-script", problem, Site(self.path)))

    def candidates(self, calls: Calls, protocols: Sequence[str]) -> Iterator[CandidateRecipe]:
        """Its variants in all that the user's arguments leave open. XML has only one."""
        choices: dict[str, Sequence[Any]] = {
            name: (1, 2, 4, 8) for name in _WIDTHS if name in self._parameters
        }
        choices["protocol"] = safe_protocols(calls, protocols)
        choices["instances"] = [
            count for count in INSTANCES if any(calls.divides(s, count) for s in calls.sizes)
        ]
        if calls.for_plans:
            choices["instances"] = [1]
        free = {k: v for k, v in choices.items() if not self._is_given(k)}
        if self.is_xml and not is_synthesized(read_bytes(self.path)):
            free = {}
        for values in product(*free.values()):
            tuned = dict(zip(free, values, strict=True))
            recipe = self._recipe(calls, tuple(tuned.items()))
            if not calls.for_plans:
                yield CandidateRecipe(recipe, calls.sizes)
                continue
            if not (protocol := tuned.get("protocol")):
                with silenced():
                    protocol = recipe.traced(0, calls.sizes[-1])[0].protocol
            yield from plan_variants(recipe, calls, protocol)

    def best_variants(self, scores: Scores, evaluator: Evaluator) -> dict[int, Score]:
        """Its fastest variant at each sampled size that any serves, even where others beat it.

        The search left most of them with only a bound, so those that may be its best are simulated.
        """
        own = [recipe for recipe in scores.evaluations if self._made(recipe)]
        while True:
            best: dict[int, Score] = {}
            unknown: dict[Recipe, dict[int, float]] = {}
            for size in scores.samples:
                known = (score for score in scores.ranked(size) if self._made(score.recipe))
                if fastest := next(known, None):
                    best[size] = fastest
                floors = {r: scores.evaluations[r].floors.get(size, inf) for r in own}
                lowest = min(floors, key=floors.__getitem__, default=None)
                if lowest and floors[lowest] < (fastest.time_us if fastest else inf):
                    unknown.setdefault(lowest, {})[size] = inf
            if not unknown:
                return best
            tasks = [EvaluationTask(r, scores.calls, sizes) for r, sizes in unknown.items()]
            for recipe, evaluation in zip(unknown, evaluator(tasks), strict=True):
                scores.record(recipe, evaluation)
                for size in unknown[recipe]:  # a script may not give the same program twice
                    scores.evaluations[recipe].floors.pop(size, None)

    def _made(self, recipe: Recipe) -> bool:
        return (recipe.source, recipe.arguments) == (self.path, self.arguments)

    def outcome(self, searches: Sequence[Scores], entries: Sequence[Entry]) -> Iterator[str]:
        """Why the bundle has no file of this script's, if it has none."""
        if any(self._made(entry.recipe) for entry in entries):
            return
        own = [v for s in searches for r, v in s.evaluations.items() if self._made(r)]
        reason = "other choices are predicted faster"
        if all(evaluation.rejection for evaluation in own):
            reason = next((str(evaluation.rejection) for evaluation in own), "it was not tried")
        elif not any(evaluation.times or evaluation.floors for evaluation in own):
            reason = "none of the sizes would select its file"
        yield f"{self.name} was not chosen, as {reason}"

    def _recipe(self, calls: Calls, tuned: Options) -> Recipe:
        told = [*call_options(calls)]
        if "topology" not in self._parameters:
            told.append(("ranks", calls.topology.ranks))
        known = tuple((k, v) for k, v in told if k in self._parameters and not self._is_given(k))
        if self.is_xml:
            return Recipe.for_calls(calls, "xml", self.path, tuned)
        own = tuple((k, v) for k, v in tuned if k in self._parameters)
        late = tuple((k, v) for k, v in tuned if k not in self._parameters)
        recipe = Recipe.for_calls(calls, "script", self.path, known + own)
        return recipe._replace(arguments=self.arguments, overrides=late)

    def _is_given(self, name: str) -> bool:
        flags = {word.partition("=")[0] for word in self.arguments}
        return bool(flags & {f"--{name}", f"--no-{name}"})


def _algorithm_parameters(path: str) -> set[str]:
    """The parameters that all of a script's @algorithm functions have.

    They decide the arguments of the script's first run, so they are read from its source.
    """
    data = read_script(path)
    try:
        tree = ast.parse(decode_text(data))
    except (SyntaxError, ValueError):  # running it will say what is wrong, and where
        return set()
    each = [
        {parameter.arg for parameter in (*node.args.args, *node.args.kwonlyargs)}
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
        and any(ast.unparse(mark).split(".")[-1] == "algorithm" for mark in node.decorator_list)
    ]
    return set.intersection(*each) if each else set()
