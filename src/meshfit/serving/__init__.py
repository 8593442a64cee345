"""Serving: traces, the plan, its price, the simulator and the search."""
