"""What happens to a row between the input and the output."""

from pipeline.steps.base import Context, Ended, Failed, OrderedStep, Pending, Routine, Step
from pipeline.steps.groups import GroupStep
from pipeline.steps.item import Item
from pipeline.steps.plan import Plan

__all__ = [
    "Context",
    "Ended",
    "Failed",
    "GroupStep",
    "Item",
    "OrderedStep",
    "Pending",
    "Plan",
    "Routine",
    "Step",
]
