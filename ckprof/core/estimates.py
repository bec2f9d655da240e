"""Holds what the estimates of all ops share."""

_BLEND = 6.1


def slowest(*times: float) -> float:
    """Returns a little more than the longest time, because no two limits overlap fully."""
    return float(sum(time**_BLEND for time in times) ** (1 / _BLEND))
