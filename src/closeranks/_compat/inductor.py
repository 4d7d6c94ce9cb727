"""What `torch.compile` does once in each process, whatever it compiles."""

from importlib import import_module


def preload() -> None:
    """It takes seconds. It starts no compile worker, and touches no device."""
    import_module("torch._inductor.compile_fx")
    import_module("torch._inductor.codecache").torch_key()
