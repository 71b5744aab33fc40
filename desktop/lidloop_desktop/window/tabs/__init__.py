"""The tabs of a goal's page, one in each module."""
