"""From a training job's layout to its checks, groups, traffic and schedules."""

from msl.planner.planning import check_job, plan_job, search_layouts
from msl.planner.remedies import Check
from msl.planner.results import Plan, Ranking

__all__ = ["Check", "Plan", "Ranking", "check_job", "plan_job", "search_layouts"]
