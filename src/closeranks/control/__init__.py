"""The channel between a worker and its agent, and the worker's end of it. Nothing here imports torch."""
