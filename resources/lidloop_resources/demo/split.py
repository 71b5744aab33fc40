"""Who pays what."""


def shares(total, people):
    """Each person's part of a bill of `total` cents."""
    return {name: round(total / len(people)) for name in people}
