"""Chooses the output that `check_numerics` blames for a gradient that is not finite."""

from collections.abc import Container, Mapping

from tb_layerstats.core.model import Key

MINUS_INF = 1
"""The state of a tensor that holds −inf, as a mask does. That of a finite one is 0."""
SPOILT = 1 << 12
"""The state of one that holds NaN or +inf. No sum of the replicas' lesser states reaches it."""


def first_fault(states: Mapping[Key, float], masks: Container[Key]) -> Key | None:
    """`states` are in forward order, and `masks` have held −inf in a step that went well.

    Another −inf is to blame if NaN follows without a finite output between, or does not follow.
    """
    first = streak = None
    for key, state in states.items():
        if state >= SPOILT:
            return streak or key
        if not state:
            streak = None
        elif key not in masks:
            first, streak = first or key, streak or key
    return first
