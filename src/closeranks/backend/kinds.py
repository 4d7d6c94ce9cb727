"""Chooses the kind of communicator."""

from closeranks.backend.communicator import Blueprint, Communicator
from closeranks.backend.device import DeviceCommunicator
from closeranks.backend.gloo import GlooCommunicator


def build(blueprint: Blueprint) -> Communicator:
    if blueprint.device.type == "cpu":
        return GlooCommunicator(blueprint)
    return DeviceCommunicator(blueprint)
