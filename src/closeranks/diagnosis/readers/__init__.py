"""From users' files to traces. Every reader treats its input as untrusted."""
