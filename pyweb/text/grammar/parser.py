"""Reads text with a rule. What may still follow is again a rule, so a parser needs no other state."""

from pyweb.text.grammar.rules import (
    EMPTY,
    Byte,
    Choice,
    Concat,
    Deferred,
    Repeat,
    Rule,
    Text,
    Words,
    choice,
    one_byte,
    repeat,
    scanned,
    sequence,
    words,
)
from pyweb.text.grammar.scanners import json_string, less


def after(rule: Rule, text: bytes) -> Rule:
    """What may follow `text`; `NOTHING` if none of the rule's texts begins so."""
    for byte in text:
        rule = _after_byte(rule, byte)
    return rule


def accepts(rule: Rule, text: str) -> bool:
    return after(rule, text.encode()).may_be_empty


def not_starting_with(rule: Rule, banned: bytes) -> Rule:
    """The rule's texts, less the empty one and those whose first byte is among `banned`."""
    bytes_before: dict[Rule, list[int]] = {}
    for byte in range(256):
        if rule.first_bytes >> byte & 1 and byte not in banned:
            bytes_before.setdefault(_after_byte(rule, byte), []).append(byte)
    return choice(*(sequence(one_byte(members), rest) for rest, members in bytes_before.items()))


def _after_byte(whole: Rule, byte: int) -> Rule:
    found: list[Rule] = []
    waiting, seen = [(whole, EMPTY)], set()  # a rule that is to take the byte, and what comes after that rule
    while waiting:
        rule, then = task = waiting.pop()
        if not rule.first_bytes >> byte & 1 or task in seen:
            continue
        seen.add(task)
        match rule:
            case Concat(first, rest):
                waiting.append((first, sequence(rest, then)))
                if first.may_be_empty:
                    waiting.append((rest, then))
            case Text(scanner, phase, least, most):
                phase, added = scanner.moves[phase][byte]
                found.append(sequence(scanned(scanner, least - added, less(most, added), phase), then))
            case Words(texts):
                found.append(sequence(words(text[1:] for text in texts if text and text[0] == byte), then))
            case Byte():
                found.append(then)
            case Choice():
                waiting.extend((branch, then) for branch in rule.branches)
            case Repeat(each, least, most):
                waiting.append((each, sequence(repeat(each, max(least - 1, 0), less(most, 1)), then)))
            case Deferred():
                waiting.append((rule.rule, then))
    return choice(*found)


def forced_text(rule: Rule, most: int) -> bytes:
    """What all of the rule's texts begin with, up to `most` bytes."""
    text = bytearray()
    while len(text) < most and not rule.may_be_empty and rule.first_bytes.bit_count() == 1:
        text.append(rule.first_bytes.bit_length() - 1)
        rule = _after_byte(rule, text[-1])
    return bytes(text)


def in_open_text(rule: Rule) -> bool:
    """Whether it begins with the rest of a `text_without`, or of a `text_until` that has no upper bound."""
    match rule:
        case Concat(first, _):
            return in_open_text(first)
        case Choice(options):
            return any(map(in_open_text, options))
    return isinstance(rule, Text) and rule.most is None and rule.scanner is not json_string()
