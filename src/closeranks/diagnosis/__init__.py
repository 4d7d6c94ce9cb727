"""Names the rank at fault, from flight-recorder rings, PyTorch's dumps or a log."""
