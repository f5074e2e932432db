"""Parsing by Brzozowski derivatives: what may follow a prefix is again a rule, so that rule is the parser's state."""

from pyweb.text.grammar.rules import (
    EMPTY,
    ByteClass,
    Choice,
    Concat,
    FreeText,
    Lazy,
    Literals,
    Repeat,
    Rule,
    branch_on_byte,
    choice,
    free_text,
    literals,
    repeat,
    sequence,
)
from pyweb.text.grammar.scanners import remaining


def derivative(rule: Rule, text: bytes) -> Rule:
    """The rule for what may follow `text`, or `NOTHING` if no match begins with it."""
    for byte in text:
        rule = _byte_derivative(rule, byte)
    return rule


def accepts(rule: Rule, text: str) -> bool:
    return derivative(rule, text.encode()).nullable


def not_starting_with(rule: Rule, banned: bytes) -> Rule:
    """The rule without its empty match, and without the matches whose first byte is among `banned`."""
    firsts = (byte for byte in range(256) if rule.first_bytes >> byte & 1 and byte not in banned)
    return branch_on_byte({byte: _byte_derivative(rule, byte) for byte in firsts})


def _byte_derivative(whole: Rule, byte: int) -> Rule:
    found: list[Rule] = []
    stack, seen = [(whole, EMPTY)], set()  # pairs of a rule that may consume the byte, and its continuation
    while stack:
        rule, then = task = stack.pop()
        if not rule.first_bytes >> byte & 1 or task in seen:
            continue
        seen.add(task)
        match rule:
            case Concat(first, rest):
                stack.append((first, sequence(rest, then)))
                if first.nullable:
                    stack.append((rest, then))
            case FreeText(scanner, state, least, most):
                state, added = scanner.step(state, byte)
                found.append(sequence(free_text(scanner, least - added, remaining(most, added), state), then))
            case Literals(texts):
                found.append(sequence(literals(text[1:] for text in texts if text and text[0] == byte), then))
            case ByteClass():
                found.append(then)
            case Choice():
                stack.extend((branch, then) for branch in rule.branches)
            case Repeat(each, least, most):
                stack.append((each, sequence(repeat(each, max(least - 1, 0), remaining(most, 1)), then)))
            case Lazy():
                stack.append((rule.rule, then))
    return choice(*found)


def forced_bytes(rule: Rule, most: int) -> bytes:
    """The prefix that all of the rule's matches share, up to `most` bytes. It is the text of jump-forward decoding."""
    text = bytearray()
    while len(text) < most and not rule.nullable and rule.first_bytes.bit_count() == 1:
        text.append(rule.first_bytes.bit_length() - 1)
        rule = _byte_derivative(rule, text[-1])
    return bytes(text)
