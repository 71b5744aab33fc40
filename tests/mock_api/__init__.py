"""A scriptable mock of the Messages API, which rejects the requests that the real API rejects."""
