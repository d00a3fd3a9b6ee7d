"""What an answer in prose says: its words, its number or its choice."""

import re
import unicodedata
from collections.abc import Sequence
from string import ascii_uppercase

_ONES = [
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen"),
    "nineteen",
]
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_VALUES = {word: n for n, word in enumerate(_ONES)}
_VALUES |= {word: 10 * n for n, word in enumerate(_TENS, 2)}
_DIGITS = r"-?(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:[.,]\d+)?|\.\d+)"
_SPELLED = rf"(?:(?:{'|'.join(_TENS)})(?:[- ](?:{'|'.join(_ONES[1:10])}))?|{'|'.join(_ONES)})\b"
_NUMBER = re.compile(rf"(?<![a-z\d_.-])(?:{_DIGITS}|{_SPELLED})")
_VIEW = r"(?:frame|image|picture|photo|view)s?"
_VIEW_NUMBER = re.compile(rf"\b{_VIEW}[-_ #]*\d+(?:(?:,? and|, | to) ?\d+(?=[,:]| [a-z]{{2}}))*")
_NO_AMOUNT = re.compile(
    r"\b(?:the|this|that|no|which|each|other) one\b|\bone of\b|\b\d+(?:st|nd|rd|th|d)\b"
)
_NOTHING = re.compile(r"\bnone\b|\b(?:are|is|see) no\b")
_METRES = {
    r"mm|millimet(?:er|re)s?": 0.001,
    r"cm|centimet(?:er|re)s?": 0.01,
    r"m|met(?:er|re)s?": 1,
    r"ft|foot|feet": 0.3048,
    r"inch(?:es)?": 0.0254,
}
_THINKING = re.compile(r"^.*</think>", re.DOTALL)
_TAGGED = re.compile(r"<answer>(.*?)(?:</answer>|$)|\\boxed\{(?:\\\w+\{)?([^{}]*)", re.DOTALL)
_ANNOUNCED = re.compile(
    r"(?:\b(?:answer|option|choice)\W*?(?:is\b|would be\b|:)|答案[是为:])", re.I
)
_DENIED = (
    r"(?:\bnot|n['\u2019]t|\bno|\bneither|\bnor|\brather than|\binstead of) (?:an? |the )?|不是"
)
# A letter of a script that puts spaces between words: not Thai, Lao, Khmer, Chinese or Japanese.
_SPACED = r"[^\W\u0e00-\u0eff\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]"


def conclusion(answer: str) -> str:
    """What the answer marks as its result, or else all of it that is no thinking."""
    text = _THINKING.sub("", unicodedata.normalize("NFKC", answer))
    if tagged := _TAGGED.findall(text):
        text = "".join(tagged[-1])
    announced = _ANNOUNCED.split(text)[-1]
    return announced if re.search(r"\w", announced) else text


def holds(text: str, words: str) -> bool:
    """Whole, in any letter case, and not denied. Of yes and no, the first one counts."""
    text, words = folded(text), folded(words)
    if words in ("yes", "no"):
        return re.findall(r"\b(?:yes|no)\b", text)[:1] == [words]
    before = f"(?<!{_SPACED})" if re.match(_SPACED, words) else ""
    after = f"(?!{_SPACED})" if re.match(_SPACED, words[-1]) else ""
    denials = re.findall(f"({_DENIED})?{before}{re.escape(words)}{after}", text)
    return "" in denials


def as_number(text: str) -> float | None:
    """The value of a text that is nothing but a number."""
    return _value(folded(text)) if _NUMBER.fullmatch(folded(text)) else None


def number(text: str, question: str = "") -> float | None:
    """The number that answers the question, in the unit that the question asks for.

    Of several, it is the first that counts what is asked about, or else the first length.
    """
    text, question = _NO_AMOUNT.sub(" ", folded(text)), folded(question)
    if re.search(rf"\b(?:which|what) {_VIEW}", question):
        text = re.sub(rf"\b{_VIEW}[-_]", " ", text)
    else:
        text = _VIEW_NUMBER.sub(" ", text)
    found = [(_value(match[0]), text[match.end() :]) for match in _NUMBER.finditer(text)]
    if not found:
        return 0 if _NOTHING.search(text) else None
    asked_unit = _unit(r".*\b(?:in|many) (?:{})\b", question)
    counted = re.search(r"how many (\w+?)e?s?\b", question)
    if counted and not asked_unit:
        counts = [value for value, rest in found if re.match(rf" (?:\w+ )?{counted[1]}", rest)]
        return (counts or found[0])[0]
    for value, rest in found:
        if unit := _unit(r"[ -]?(?:{})\b", rest):
            return value * unit / (asked_unit or unit)
    return found[0][0]


def choice(text: str, choices: Sequence[str]) -> int | None:
    """The index of the option whose letter is given, or else of the one option that is named."""
    letters = ascii_uppercase[: len(choices)]
    if (exact := option(text.strip(" \n.:()[]*$\"'"), choices)) is not None:
        return exact
    text = re.sub(rf"(?i:{_DENIED})(?:option )?\(?[{letters}]\b", " ", text)
    # "A" and "I" are words too, so they count only where no word could stand.
    ending = r"(?=[.):*,\]\n]|\s*$| [-(]| (?:is|because|since|as|or|and)\b)"
    marked = rf"(?<!{_SPACED})(?<![-'])([AI]{ending}|[B-HJ-Z](?!{_SPACED}|[-']))"
    given = [letter for letter in re.findall(marked, text) if letter in letters]
    if len(set(given)) > 1:  # it discusses several, so only a verdict at either end counts
        given = re.findall(rf"\b(?i:so|thus|therefore|hence)\b[^.]*?\b([{letters}])\W*$", text)
        opening = re.match(rf"\W*([{letters}])\b(.*?)(?:[.,] |\n|$)(?!\W*[{letters}][.)])", text)
        if not given and opening and not re.search(marked, opening[2]):
            given = [opening[1]]
        return letters.index(given[0]) if given else None
    if given:
        return letters.index(given[0])
    if small := re.match(rf"\W*([{letters.lower()}])[.)]", text):
        return letters.index(small[1].upper())
    named = [each for each in choices if says(text, each)]
    longest = [a for a in named if not any(a != b and holds(b, a) for b in named)]
    return choices.index(longest[0]) if len(longest) == 1 else None


def option(text: str, choices: Sequence[str]) -> int | None:
    """The index of the option that has exactly this text, or else this letter."""
    texts = [folded(each) for each in choices]
    letters = list(ascii_uppercase[: len(choices)].lower())
    for names in texts, letters:
        if folded(text) in names:
            return names.index(folded(text))
    return None


def says(text: str, wanted: str, question: str = "") -> bool:
    """Whether the text gives that number, however it is written, or else holds those words."""
    if (value := as_number(wanted)) is None:
        return holds(text, wanted)
    given = number(text, question)
    return given is not None and abs(given - value) <= 1e-9 * abs(value)


def folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _value(written: str) -> float:
    if written[0].isalpha():
        return sum(_VALUES[word] for word in re.split("[- ]", written))
    thousands = re.match(r"-?[1-9]\d{0,2},\d{3}(?!\d)", written)
    return float(written.replace(",", "" if thousands else "."))


def _unit(pattern: str, text: str) -> float | None:
    """In metres, the unit whose name completes the pattern at the text's start."""
    for names, metres in _METRES.items():
        if re.match(pattern.format(names), text, re.DOTALL):
            return metres
    return None
