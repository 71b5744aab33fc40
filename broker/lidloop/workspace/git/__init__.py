"""A goal's private repository, and the transfer of files between it and the user's project."""
