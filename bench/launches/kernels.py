"""The cost of a compiled program: that of each kernel, times how often its computation runs."""

import math
import re

from bench.launches import model
from bench.launches.hlo import parse
from bench.launches.model import Cost
from bench.launches.trips import SITE
from bench.launches.work import routine_of, side_of, sort_stages, work_of

# These launch nothing.
FREE = {
    "add-dependency", "after-all", "allocatebuffer", "async-done", "bitcast", "constant", "copy-done",
    "get-tuple-element", "opt-barrier", "parameter", "tuple",
}  # fmt: skip


def cost_of(text, card, trips):
    """The mean cost of a call of the program with this HLO."""
    entry, computations = parse(text)

    def visit(name, times):
        if not times:
            return
        computation = computations[name]
        for key, each in computation.items():
            routine = routine_of(each)
            if routine == "while":
                known = each.find(r'"known_trip_count":\{"n":"(\d+)"')
                turns = int(known) if known else trips.share(_site_of(each, "while"))
                visit(each.callee("body"), times * turns)
                if not known:
                    visit(each.callee("condition"), times * (turns + 1))
                    total.waits += times * (turns + 1)
            elif routine == "conditional":
                site = _site_of(each, "cond")
                if len(each.branches) != trips.sites[site].bodies:
                    raise LookupError(f"XLA has merged branches of {each.op_name}")
                total.waits += times
                for index, branch in enumerate(each.branches):
                    visit(branch, times * trips.share(site, index))
            elif routine in ("call", "async-start"):
                visit(each.callee("to_apply") or each.callee("calls"), times)
            elif routine == "pallas":
                *batch, variables = each.shapes[0].dimensions
                steps = trips.steps(int(SITE.findall(each.op_name)[-1]))
                total.add(model.pallas_step(card, math.prod(batch), variables), times * steps)
                total.launches += times
            elif "__phased_block_cluster" in each.attributes:
                phases = computations[each.callee("calls")]
                works = [
                    work_of(key, phases, computations) for key in phases if phases[key].opcode not in FREE
                ]
                total.add(model.phased_kernel(card, works), times)
            elif routine not in FREE:
                work = work_of(key, computation, computations)
                total.add(model.kernel(card, work, _library_launches(each, computation)), times)

    total = Cost(calls=1)
    visit(entry, 1)
    return total


def _site_of(instruction, primitive):
    """Only the innermost scope will do: the others belong to the loops around this one."""
    if not (found := re.search(rf"{SITE.pattern}\)*/{primitive}$", instruction.op_name)):
        raise LookupError(f"no counter for the {instruction.opcode} at {instruction.op_name!r}")
    return int(found[1])


def _library_launches(instruction, computation):
    routine = routine_of(instruction)
    if routine in model.PANEL_LAUNCHES:
        return model.panel_launches(routine, side_of([computation[each] for each in instruction.operands]))
    if routine == "sort":
        return model.sort_launches(sort_stages(instruction))
    if instruction.opcode == "custom-call":
        return model.PRODUCT_LAUNCHES if routine in ("dot", "top-k") else model.OTHER_LAUNCHES
    return 0
