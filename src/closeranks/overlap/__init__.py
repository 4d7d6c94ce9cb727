"""How much of each collective ran behind compute, from a profiler trace. It does not import torch."""

from closeranks.overlap.analysis import analyze
from closeranks.overlap.events import TraceError
from closeranks.overlap.report import Report

__all__ = ["Report", "TraceError", "analyze"]
