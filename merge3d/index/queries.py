"""What to search for, given the questions of a conversation.

The words here are English. A question in another language is searched for as a whole.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

MOST_THINGS = 3
LONGEST = 2000  # characters of a turn that are read, from its end
_NO_THING = set(
    """
    a about above across after against all along also am among an and another answer any anything
    are around as at be been before behind below beneath beside besides between both bottom
    briefly by can center centre clearly close closer closest color colored colors colour
    coloured colours corner could describe detail did direction distance do does each else end far
    farther farthest find first for found frame frames from front give has have here how i if image
    images in inside into is it its json just keys kind kinds lay leaning left letter lie lies like
    locate located look looking looks lying made many material me metres meters middle most mounted
    much my name near nearer nearest next no not now number object objects of off on one ones only
    onto opposite option or other our out outside over photo picture place placed please right room
    s say scene see seen sentence shape short show shown shows side single sit sits sitting size so
    some something sort stand standing stands tell than that the their them then there these they
    thing things this those to too top toward towards type under underneath up us using view
    visible was we were what when where whether which who why will with within word words would yes
    you your
    """.split()  # noqa: SIM905
)
_EVERYWHERE = {"wall", "walls", "floor", "ground", "ceiling"}  # no frame of their own would help
_REFERS_BACK = re.compile(
    r"^(?:and|what about|how about)\b|\b(?:it|its|them|they|their|those)\b|\b(?:that|there)\W*$"
    r"|\bthat one\b"
)


class Query(NamedTuple):
    whole: str  # empty if the turn has no words
    things: list[str]  # what it names, in order

    @property
    def searches(self) -> list[list[str]]:
        """One for the whole question, and one for each thing if there are several.

        A search's score is the sum of its texts'. The model was trained on captions, so the
        question is also put as one.
        """
        caption = [f"a photo of {' and '.join(self.things)}"] if self.things else []
        objects = [thing for thing in self.things if thing not in _EVERYWHERE]
        each = [[f"a photo of a {thing}"] for thing in objects] if len(objects) > 1 else []
        return [[self.whole, *caption], *each]


def queries_of(turns: Sequence[str]) -> list[Query]:
    """One for each of the user's turns. A follow-up keeps the subject of the turn before it."""
    queries: list[Query] = []
    subject: list[str] = []
    for turn in turns:
        question = _question(turn)
        things = _things(question)
        if question and subject and (not things or _REFERS_BACK.search(question)):
            things = list(dict.fromkeys([*things[: MOST_THINGS - 1], *subject]))
            question = f"{', '.join(subject)}: {question}"
        things = things[:MOST_THINGS]
        subject = things or subject
        queries.append(Query(question, things))
    return queries


def _question(turn: str) -> str:
    """Its sentences that ask, without the instructions around them; or else all of it."""
    text = turn[-LONGEST:].lower()
    sentences = re.split(r"(?<=[.!?])\s+|\n", text)
    asking = " ".join(sentence for sentence in sentences if sentence.rstrip().endswith("?"))
    question = asking if _things(asking) else text
    return question.strip() if re.search(r"\w", question) else ""


def _things(question: str) -> list[str]:
    """The runs of words that could name something: "coffee machine", and not "next to the"."""
    runs: list[list[str]] = [[]]
    for word in re.findall(r"[^\W_]+|[^\w\s-]", question.replace("bounding box", "")):
        if word.isalpha() and len(word) > 1 and word not in _NO_THING:
            runs[-1].append(word)
        else:
            runs.append([])
    return list(dict.fromkeys(" ".join(run) for run in runs if run))
