"""The process: its resources and engines, the registry of feeds, their supervisor and metrics."""
