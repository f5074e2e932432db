"""Holds a reply to a grammar: rules over UTF-8 bytes, JSON Schema as such rules, and the tokens that they allow."""

from pyweb.text.grammar.matcher import GrammarCompiler, GrammarMatcher
from pyweb.text.grammar.parser import accepts, after, not_starting_with
from pyweb.text.grammar.rules import SPACE, Rule, choice, literal, optional, repeat, sequence, text_until, text_without
from pyweb.text.grammar.schema import as_schema, json_value

__all__ = [
    "SPACE",
    "GrammarCompiler",
    "GrammarMatcher",
    "Rule",
    "accepts",
    "after",
    "as_schema",
    "choice",
    "json_value",
    "literal",
    "not_starting_with",
    "optional",
    "repeat",
    "sequence",
    "text_until",
    "text_without",
]
