"""`closeranks run`: an agent that is the workers' parent, and the coordinator.

The decisions are made in `membership`. This package does the I/O, and never imports torch in the agent.
"""
