"""Reads the output of nccl-tests, rccl-tests and MSCCL++'s executor test, as people save it.

Launchers put tags before lines, and other output comes between them. So each thing is searched for
anywhere in a line. A row is printed in three pieces, between which a tag or a whole line can land.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import chain, dropwhile, takewhile
from typing import NamedTuple

from msl.calibration.json_logs import read_json_log
from msl.calibration.runs import ERROR_CODE, Confirmation, Gpu, Row, Run, Timing, library_of
from msl.diagnostics import Site, file_error
from msl.support.arguments import as_path, public_call
from msl.support.inputs import display_name, lines_of
from msl.tuner.confirm import FAILED, MARK

_MAX_BYTES = 1 << 30
_MAX_ROWS = 200_000
_MAX_TAG = 200
_TIMING_COLUMNS = 4
_WITH_STATISTICS = 8
"""The columns of a placement if each iteration is timed too."""

_OP = "sum|prod|max|min|avg|mulsum|none"
_TYPE = r"u?int\d*|char|half|double|b?float\d*|(?:fp?|bf)\d\w*"
_NUMBER = r"-?(?:\d+\.?\d*(?:[eE][-+]?\d+)?|nan|inf)\*?|N/A"
_ROW_START = re.compile(rf"(?<![\w.-])(\d{{1,18}})\s++(\d{{1,18}})\s++({_TYPE})")
_PIECE = re.compile(rf"(?<!\S)(?:(?:{_NUMBER})\s++){{3}}(?:N/A|\d+)\s*$")
_PREAMBLE = re.compile(r"\s*($|```|//)")
"""A line that may come before pasted JSON: a blank, a Markdown fence or a comment."""
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_MPI_TAG = re.compile(r"\[[^][]{0,200}\]<std(?:out|err)>:")
_LIBRARY_MESSAGE = re.compile(r"(?<!\S)(\S+):\d+:\d+ \[\d+\] (?:\S+ )?NCCL (?:INFO|WARN).*")
_PYTHON_EXECUTOR = re.compile(
    r"Rank: (\d{1,9}) Execution time: (\d+\.?\d*(?:e[-+]\d+)?) us, data size: (\d{1,18}) bytes"
)
_NATIVE_EXECUTOR = re.compile(r"Rank (\d{1,9}): (\d{1,18}) bytes (\d+\.?\d*(?:e[-+]\d+)?) us")


@public_call
def read_log(path: str | os.PathLike[str]) -> list[Run]:
    """The runs in a log, in text or JSON. Raises MslError if there is no row of times."""
    path = as_path(path, "a log")
    file = display_name(path)
    with closing(lines_of(path, _MAX_BYTES)) as lines:  # type: ignore[type-var]
        numbered = dropwhile(lambda each: _PREAMBLE.match(each[1]), enumerate(lines, 1))
        number, first = next(numbered, (0, ""))
        if re.match(r"\s*(\{\s*(\"|$)|\[\s*(\{|$))", first):
            runs = read_json_log("\n" * (number - 1) + first + "".join(lines), file)
        else:
            runs = _TextReader(file).read(chain([(number, first)], numbered))
    if not any(run.rows for run in runs):
        problem = "this holds no complete row of times from nccl-tests, rccl-tests or executor_test"
        broken = [line for run in runs for line in run.broken_lines]
        raise file_error(ERROR_CODE, problem, file, min(broken, default=0))
    return runs


class _OpenRow(NamedTuple):
    """A row whose first piece has been read. `tag` matches what its launcher adds."""

    row: Row
    tag: re.Pattern[str] | None
    words: list[str]


class _TextReader:
    """Collects the runs of one text log, a line at a time."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._line = 0
        self._rows = 0
        self._runs = [Run(Site(file))]
        self._seen: set[str] = set()
        """The parts of the current run's output that come only once."""
        self._open: _OpenRow | None = None
        self._ranks_in_row: set[int] = set()
        """The ranks of the executor test that have printed the last row's time."""
        readers: dict[str, Callable[[re.Match[str]], None]] = {
            rf"{MARK} (stock|bundle) (\w+): (.*)": self._read_mark,
            FAILED: self._read_failure,
            r"-tests version .*([nr]ccl)-library=(\d{1,9})": self._read_versions,
            r"Collective test starting: *(\S+)": self._read_name,
            r"Collective test concluded|Avg bus bandwidth": self._read_end,
            r"nThread\s+\d+\s+nGpus.*?\s(\d{1,9})\s.*": self._read_settings,
            r"Blocking Enabled:": self._read_blocking,
            r"Using devices": lambda _: self._start("devices"),
            r"Rank\s+(\d{1,9})\s+(?:Group\s+(\d{1,9})\s+)?Pid\s+\d+\s+on\s+(\S+)\s+device\s+"
            r"(\d+\s+\[[^]]*\])(.*)": self._read_gpu,
            r"([NR]CCL) version\s*:?\s*(\d+(?:\.\d+)+(?:\.MSCCL[.\d]*\d)?)": self._read_library,
            r"\bsize\s+count\s+type\s.*time.*": self._read_header,
            r"\bbytes\s+N\s+type\s": self._refuse_first_layout,
            r"Out of bounds values\s*:\s*(\d{1,18})": self._read_check,
            r"\w_perf(?:_mpi)?\b|executor_test\b": self._read_command,
        }
        self._readers = [(re.compile(pattern), read) for pattern, read in readers.items()]

    @property
    def _run(self) -> Run:
        return self._runs[-1]

    def read(self, lines: Iterator[tuple[int, str]]) -> list[Run]:
        for self._line, line in lines:
            self._read_line(" ".join(_MPI_TAG.sub(" ", _COLOUR.sub("", line)).split()))
        self._drop_open_row()
        return [run for run in self._runs if run.rows or run.broken_lines or run.confirmation]

    def _read_line(self, line: str) -> None:
        if "NCCL INFO" in line or "NCCL WARN" in line:
            line = _LIBRARY_MESSAGE.sub(self._without_message, line)
        readers = self._open_row, self._read_executor_times, self._read_heading
        if not line or any(read(line) for read in readers):
            return
        if self._open:
            self._continue_row(line)
        elif self._run.columns and "end" not in self._seen and _PIECE.search(line):
            self._run.broken_lines.append(self._line)

    def _without_message(self, message: re.Match[str]) -> str:
        """The end of a row's piece, if a message of the library followed it without a space."""
        if "CCL version" in message[0]:
            self._read_heading(message[0])
        if re.search(r"Connected [1-9]\d* MSCCL algorithms", message[0]):
            self._run.may_run_files = True
        word = message[1]
        hosts = [gpu.host for gpu in self._run.gpus.values() if word.endswith(gpu.host)]
        if hosts:
            return word.removesuffix(max(hosts, key=len))
        piece = re.match(rf"-1|{_OP}|{_TYPE}|N/A|\d+(?:e[-+]\d\d)?(?=[A-Za-z])", word)
        is_in_row = self._open or _ROW_START.search(message.string)
        return piece[0] if piece and is_in_row and message.string[: message.start()].strip() else ""

    def _read_heading(self, line: str) -> bool:
        for pattern, read in self._readers:
            if match := pattern.search(line):
                read(match)
                return True
        return False

    def _start(self, part: str) -> None:
        """Notes a part that comes before the rows. It may be the first sign of another run."""
        if self._run.rows or self._seen & {part, "end"}:
            self._next_run()
        if not self._seen:
            self._run.site = Site(self._file, self._line)
        self._seen.add(part)

    def _next_run(self) -> None:
        self._drop_open_row()
        self._runs.append(Run(Site(self._file, self._line)))
        self._seen = set()

    def _read_mark(self, match: re.Match[str]) -> None:
        self._next_run()
        self._start("mark")
        spread = re.search(r"-np \d+ -N (\d{1,9}) ", match[3])
        ranks_in_node = int(spread[1]) if spread else None
        self._run.confirmation = Confirmation(match[1] == "stock", match[2], ranks_in_node)
        self._run.commands.append(match[3])

    def _read_failure(self, _: re.Match[str]) -> None:
        if run := next((each for each in reversed(self._runs) if each.confirmation), None):
            run.has_failed = True

    def _read_command(self, match: re.Match[str]) -> None:
        if self._run.confirmation and "end" not in self._seen:
            return  # the mark has the command, so this is a warning or a traceback
        is_between_runs = "end" in self._seen or self._run.is_executor_test
        if is_between_runs:
            self._next_run()
        if not self._run.rows:
            self._run.commands.append(match.string)

    def _read_versions(self, match: re.Match[str]) -> None:
        self._start("versions")
        self._run.library = library_of(match[1], int(match[2]))

    def _read_name(self, match: re.Match[str]) -> None:
        self._start("name")
        self._run.test = os.path.basename(match[1])

    def _read_settings(self, match: re.Match[str]) -> None:
        self._start("settings")
        settings = dict(re.findall(r"(agg iters|graph):\s*(\d{1,9})", match[0]))
        self._run.gpus_per_thread = int(match[1])
        self._run.aggregated_calls = int(settings.get("agg iters", 1))
        self._run.is_in_graph = int(settings.get("graph", 0)) > 0

    def _read_blocking(self, _: re.Match[str]) -> None:
        self._run.is_blocking = True

    def _read_gpu(self, match: re.Match[str]) -> None:
        if self._run.rows:
            self._next_run()
        self._run.gpus[int(match[1])] = Gpu(
            match[3], match[5].strip(), int(match[2] or 0), match[4]
        )

    def _read_library(self, match: re.Match[str]) -> None:
        if "end" in self._seen:
            self._next_run()
        self._run.library = f"{match[1]} {match[2]}"
        self._run.may_run_files |= "MSCCL" in match[2]

    def _read_header(self, match: re.Match[str]) -> None:
        self._start("header")
        self._run.columns = tuple(match[0].split())
        self._run.is_host_time = "cputime" in self._run.columns

    def _refuse_first_layout(self, match: re.Match[str]) -> None:
        problem = "this table is from an nccl-tests older than 2019, which counts sizes otherwise"
        raise file_error(ERROR_CODE, problem, self._file, self._line, "measure with a newer one")

    def _read_check(self, match: re.Match[str]) -> None:
        self._run.has_failed_check |= int(match[1]) > 0
        self._read_end(match)

    def _read_end(self, match: re.Match[str]) -> None:
        self._drop_open_row()
        self._seen.add("end")

    def _open_row(self, line: str) -> bool:
        """Begins a row, if the line has the start of one."""
        if not (found := _ROW_START.search(line)):
            return False
        tag = _tag_pattern(line[: found.start()].strip())
        text = line[found.start() :]
        text = tag.sub(" ", text) if tag else text
        if not (start := _ROW_START.match(text)) or text[start.end() :][:1].strip():
            return False
        if "end" in self._seen or self._run.is_executor_test:
            self._next_run()
        self._drop_open_row()
        if not self._run.site.line:
            self._run.site = Site(self._file, self._line)
        self._open = _OpenRow(Row(self._line, int(start[1]), int(start[2]), start[3]), tag, [])
        self._continue_row(text[start.end() :])
        return True

    def _continue_row(self, text: str) -> None:
        assert self._open
        row, tag, earlier = self._open
        words = (tag.sub(" ", text) if tag else text).split()
        if row.line != self._line and words and not re.fullmatch(_NUMBER, words[0]):
            words = words[1:]  # a tag that differs from line to line
        if words and not earlier and re.fullmatch(_OP, words[0]):
            row = row._replace(op=words.pop(0))
        numbers = list(takewhile(lambda word: re.fullmatch(_NUMBER, word), words))
        if row.line != self._line and len(numbers) < _TIMING_COLUMNS:
            return  # other output
        self._open = _OpenRow(row, tag, earlier + numbers)
        if complete := _completed(row, self._open.words, self._run.columns):
            self._open = None
            self._add(complete)

    def _drop_open_row(self) -> None:
        if self._open:
            self._run.broken_lines.append(self._open.row.line)
        self._open = None

    def _read_executor_times(self, line: str) -> bool:
        """Each rank prints its own time, and the slowest counts."""
        found = [(m[1], m[3], m[2]) for m in _PYTHON_EXECUTOR.finditer(line)]
        prints_output_size = bool(found)
        found += _NATIVE_EXECUTOR.findall(line)
        for rank, size, time in ((int(r), int(s), float(t)) for r, s, t in found):
            if self._run.rows and not self._run.is_executor_test:
                self._next_run()
            run = self._run
            if not run.site.line:
                run.site = Site(self._file, self._line)
            run.is_executor_test, run.prints_output_size = True, prints_output_size
            run.gpus[rank] = Gpu("", "")
            if run.rows and run.rows[-1].size == size and rank not in self._ranks_in_row:
                time = max(time, run.rows.pop().timings[True].time_us)
            else:
                self._ranks_in_row = set()
            self._ranks_in_row.add(rank)
            self._add(Row(self._line, size, out_of_place=Timing(time), in_place=Timing(time)))
        return bool(found)

    def _add(self, row: Row) -> None:
        self._rows += 1
        if self._rows > _MAX_ROWS:
            raise file_error("limit", f"a log has at most {_MAX_ROWS:,} rows", self._file)
        self._run.rows.append(row)


def _tag_pattern(prefix: str) -> re.Pattern[str] | None:
    """Matches the tag that a launcher has put before a row, where it comes again."""
    if not prefix or len(prefix) > _MAX_TAG or re.fullmatch(r"[\d.]+", prefix):
        return None
    pattern = re.escape(prefix)
    # Its numbers may be a time of day. But a leading one must not take in a column's digits.
    return re.compile(pattern if prefix[0].isdigit() else re.sub(r"\d+", r"\\d+", pattern))


def _completed(row: Row, numbers: list[str], columns: tuple[str, ...]) -> Row | None:
    """`row` with the root and the timings in `numbers`; None unless they are just those."""
    has_root = len(numbers) % _TIMING_COLUMNS == 1
    if columns and has_root != ("root" in columns):
        return None
    if has_root:
        if not re.fullmatch(r"-?\d{1,9}", numbers[0]):
            return None
        row, numbers = row._replace(root=int(numbers[0])), numbers[1:]
    placements = columns.count("algbw") or 2
    has_statistics = "i_min" in columns if columns else len(numbers) == 2 * _WITH_STATISTICS
    width = _WITH_STATISTICS if has_statistics else _TIMING_COLUMNS
    groups = [numbers[at : at + _TIMING_COLUMNS] for at in range(0, len(numbers), width)]
    if len(numbers) != placements * width or any("N/A" in group[:-1] for group in groups):
        return None
    timings = [_timing(*(word.rstrip("*") for word in group)) for group in groups]
    # rccl-tests can leave out the first placement.
    return row._replace(out_of_place=timings[0] if placements > 1 else None, in_place=timings[-1])


def _timing(time: str, algbw: str, busbw: str, wrong: str) -> Timing:
    return Timing(float(time), float(algbw), float(busbw), None if wrong == "N/A" else float(wrong))
