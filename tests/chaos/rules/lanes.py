from asyncpool import Lane, Rate
from tests.chaos import load
from tests.chaos.rules import plan

SETTINGS = {
    **{lane: {"key_limit": limit} for lane, limit in plan.KEY_LIMITS.items()},
    "key_rate": {"key_rate": Rate(plan.KEY_RATE)},
    "key_order": {"key_order": True},
    "rate": {"rate": Rate(plan.RATE)},
}


def all_lanes():
    """Their limits add up to `--workers`, so that no lane slows another."""
    checked, in_force = plan.rules_of_this_child()
    lanes = {"default": Lane(limit=load.SLOTS)}
    for name, shape in plan.lanes_for(checked).items():
        rules = {rule: value for rule, value in SETTINGS.get(name, {}).items() if rule in in_force}
        lanes[name] = Lane(limit=shape.slots, queue_size=plan.QUEUE_SIZE, **rules)
    return lanes
