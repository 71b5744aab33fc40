import unittest

from split import shares


class Shares(unittest.TestCase):
    def test_an_even_bill_is_split_evenly(self):
        self.assertEqual(shares(900, ["north", "south"]), {"north": 450, "south": 450})

    def test_no_cent_is_lost(self):
        parts = shares(1000, ["north", "south", "east"])
        self.assertEqual(sorted(parts.values()), [333, 333, 334])
