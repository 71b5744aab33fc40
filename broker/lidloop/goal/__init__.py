"""The stored state of one goal, and the rules that apply to it. Nothing here runs an agent."""
