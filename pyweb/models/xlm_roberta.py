"""XLM-RoBERTa: RoBERTa, with a vocabulary of a hundred languages."""

from pyweb.models.roberta import DEFAULTS, network

__all__ = ["DEFAULTS", "network"]
