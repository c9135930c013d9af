"""Experiments from a YAML file: options, factories, and running one."""
