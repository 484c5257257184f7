"""Emulated batteries, panels and links."""
