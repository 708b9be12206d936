from asyncpool import Lane, Rate
from tests.chaos import load
from tests.chaos.rules import plan

SETTINGS = {"key_limit": plan.KEY_LIMIT, "key_rate": Rate(plan.KEY_RATE), "rate": Rate(plan.RATE)}


def all_lanes():
    """Their limits add up to `--workers`, so that no lane slows another."""
    checked, in_force = plan.rules_of_this_child()
    lanes = {"default": Lane(limit=load.SLOTS)}
    for name, shape in plan.lanes_for(checked).items():
        rule = {name: SETTINGS[name]} if name in in_force & SETTINGS.keys() else {}
        lanes[name] = Lane(limit=shape.slots, queue_size=plan.QUEUE_SIZE, **rule)
    return lanes
