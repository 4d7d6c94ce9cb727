"""Chooses the kind of communicator."""

from closeranks.backend.communicator import Blueprint, Communicator
from closeranks.backend.device import DeviceCommunicator
from closeranks.backend.gloo import GlooCommunicator


def build(blueprint: Blueprint) -> Communicator:
    options = blueprint.options
    if options.symmetric_memory or options.zero_cta:
        # Imported late: most jobs never need it, and it uses the network, which imports this module.
        from closeranks.backend.symmetric import choice

        communicator = choice.zero_cta(blueprint) if options.zero_cta else choice.symmetric(blueprint)
        if communicator is not None:
            return communicator
    if blueprint.device.type == "cpu":
        return GlooCommunicator(blueprint)
    return DeviceCommunicator(blueprint)
