"""Inference on the node: a watched folder and a Python call, both on the latest adopted model."""

from sunfed_agent.serving.client import predict
from sunfed_agent.serving.settings import ServingSettings
from sunfed_agent.serving.watcher import Watcher

__all__ = ["ServingSettings", "Watcher", "predict"]
