"""Runs commands in an OS sandbox that restricts their files, network and resources."""
