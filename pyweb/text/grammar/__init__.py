"""Constrained decoding: grammars over UTF-8 bytes, JSON Schema as such a grammar, and masks of the allowed tokens."""

from pyweb.text.grammar.matcher import GrammarCompiler, GrammarMatcher
from pyweb.text.grammar.rules import Rule
from pyweb.text.grammar.schema import json_value

__all__ = ["GrammarCompiler", "GrammarMatcher", "Rule", "json_value"]
