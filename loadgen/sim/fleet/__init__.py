"""Agents, a router and any number of engines, on one virtual clock."""
