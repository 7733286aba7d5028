"""Verifies a plan from its JSON alone: `verify.PlanVerifier` runs the checks in order."""
