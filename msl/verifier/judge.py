"""The verifier's checks, in the order in which each makes the next one possible."""

from collections.abc import Iterator

from msl.ir.collectives import Collective
from msl.ir.execution import connect, largest_size
from msl.ir.operations import fold
from msl.ir.schedule import Schedule
from msl.ir.targets import MAX_ITERATIONS, Target
from msl.quantities import format_size
from msl.verifier import results
from msl.verifier.findings import Finding, fault
from msl.verifier.loading import LoadingRules
from msl.verifier.memory import Slots, list_accesses, locate
from msl.verifier.precedence import Precedence
from msl.verifier.progress import Execution, execute, match_messages, unreleased_waits
from msl.verifier.races import Races


def verify(schedule: Schedule, target: Target) -> list[Finding]:
    """Every fault of `schedule` on `target`, at the sizes and placements that it admits."""
    execution, findings = find_execution(schedule, target)
    if execution and schedule.collective:
        findings += check_data(execution, schedule.collective, target)
    return findings


def find_execution(schedule: Schedule, target: Target) -> tuple[Execution | None, list[Finding]]:
    """The faults in loading and finishing, and an execution unless they rule one out."""
    rules = LoadingRules(schedule, target)
    findings = [*rules.header(), *rules.ranks(), *rules.threadblocks(), *rules.steps()]
    if fatal := list(rules.structure()):
        return None, findings + fatal
    operations, connections = fold(schedule), connect(schedule)
    findings += rules.operations(operations)
    if fatal := list(rules.connections(connections)):
        return None, findings + fatal
    sender, fatal = match_messages(schedule, operations, connections)
    if fatal := fatal + unreleased_waits(schedule, operations):
        return None, findings + fatal
    most, bound = largest_size(schedule, target), target.largest_size(schedule.max_bytes)
    if bound is None or bound > most:
        message = f"calls above {format_size(most)} need over {MAX_ITERATIONS:,} loop iterations"
        findings.append(fault("iterations", f"{message}, and may hang", schedule.site))
    sizes = schedule.min_bytes, most if bound is None else min(bound, most)
    execution, hangs = execute(schedule, operations, connections, sender, target, sizes)
    return execution, findings + hangs


def check_data(execution: Execution, collective: Collective, target: Target) -> Iterator[Finding]:
    """The faults in what one placement of the call reads, writes and ends with."""
    slots = Slots(execution.schedule, collective)
    operands, outside = locate(execution, slots)
    if outside:
        yield from outside
        return
    accesses = list_accesses(execution, operands)
    yield from results.forbidden_accesses(execution, slots, accesses)
    races = Races(execution, accesses, Precedence(execution))
    if found := races.find():
        yield from found
        return
    if execution.schedule.protocol == target.unfenced_protocol:
        yield from races.find_after_unfenced_sends(operands)
    memory = slots.initial_contents()
    yield from results.unwritten_reads(execution, accesses, memory)
    results.run_symbolically(execution, operands, memory)
    yield from results.wrong_results(execution, slots, accesses, memory)
