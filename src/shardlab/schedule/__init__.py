"""Pipeline schedules as data: a list of actions for each rank. This package needs no torch."""

from shardlab.schedule.actions import Action, Schedule, ScheduleError, Slot
from shardlab.schedule.costs import Costs
from shardlab.schedule.files import load, read_csv, write_csv
from shardlab.schedule.generators import GENERATORS, generate
from shardlab.schedule.simulator import Deadlock, Simulation, simulate, validate

__all__ = [
    "GENERATORS",
    "Action",
    "Costs",
    "Deadlock",
    "Schedule",
    "ScheduleError",
    "Simulation",
    "Slot",
    "generate",
    "load",
    "read_csv",
    "simulate",
    "validate",
    "write_csv",
]
