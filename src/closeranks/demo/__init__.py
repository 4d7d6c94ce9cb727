"""`closeranks demo`: a small GPT learns some prose twice, and loses a rank the second time."""
