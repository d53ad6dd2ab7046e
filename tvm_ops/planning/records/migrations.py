"""Brings the plan of an older record up to this release's names."""

from tvm_ops.problem.plan import Plan

# For each version, the knobs that the next one renamed. No two algorithms gave one of these two meanings.
_RENAMED = {1: {"stream": "streamed", "chunks": "filter_tasks"}}
VERSION = max(_RENAMED) + 1


def migrated(plan: Plan, version: int) -> Plan:
    knobs = plan.knobs
    for step in range(version, VERSION):
        knobs = {_RENAMED[step].get(knob, knob): value for knob, value in knobs.items()}
    return Plan.of(plan.algorithm, knobs)
