"""Gives `esub.submit.answer` to the command line."""

from esub.submit import answer

__all__ = ["answer"]
