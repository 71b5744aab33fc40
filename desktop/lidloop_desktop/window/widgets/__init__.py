"""Composite widgets that pages and tabs use."""
