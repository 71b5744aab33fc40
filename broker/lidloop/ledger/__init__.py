"""Token and cost accounting: a reservation before each request, a charge after it, and cost reports."""
