import unittest

from receipt import receipt


class Receipt(unittest.TestCase):
    def test_each_person_has_a_line(self):
        self.assertEqual(receipt({"north": 334, "south": 333}), "north $3.34\nsouth $3.33")

    def test_cents_have_two_digits(self):
        self.assertEqual(receipt({"north": 450}), "north $4.50")
