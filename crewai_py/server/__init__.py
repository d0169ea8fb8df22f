"""Crews as a service: an HTTP API for many tenants, on any number of workers."""

from crewai_py.server.app import create_app

__all__ = ["create_app"]
