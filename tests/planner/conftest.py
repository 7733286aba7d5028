from tests.planner.jobs import brief_tuning, slow_library  # noqa: F401
