"""Plugins for serving engines. Each is found by its entry point."""
