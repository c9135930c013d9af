"""What made a run: its script, command, code, packages, machine and scheduler job."""

from trackhub.provenance.environment import env_info

__all__ = ["env_info"]
