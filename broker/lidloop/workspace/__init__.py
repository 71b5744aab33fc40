"""A goal's snapshot of the project, its sessions' workspaces, and the delivery of its result."""
