"""What the table gets to see."""


def receipt(shares):
    """One line for each person."""
    raise NotImplementedError
