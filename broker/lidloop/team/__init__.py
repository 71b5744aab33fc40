"""The agents of one run: their tools, prompts and tasks, and the done gate."""
