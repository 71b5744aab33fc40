"""A client that gives a goal the tools of MCP servers. Lidloop's own MCP server is in `integrations`."""
