"""Lower bounds on the time of a collective on a topology, with their certificates."""
