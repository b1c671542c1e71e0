"""Scenarios: what to simulate, read from TOML and checked before anything runs."""

from mrc_sim.scenario.load import ScenarioError, default_scenario, load_scenario, parse_scenario
from mrc_sim.scenario.model import FabricSpec, Fault, Flow, Job, NicSpec, Scenario
from mrc_sim.scenario.workloads import Transfer, transfers

__all__ = [
    "FabricSpec",
    "Fault",
    "Flow",
    "Job",
    "NicSpec",
    "Scenario",
    "ScenarioError",
    "Transfer",
    "default_scenario",
    "load_scenario",
    "parse_scenario",
    "transfers",
]
