"""From a training job's layout to its groups, traffic and schedules."""
