from tests.planner.jobs import brief_tuning  # noqa: F401
