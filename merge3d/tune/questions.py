"""What the teacher is asked. Long answers carry the most about a scene, so most are open."""

from itertools import product

QUESTIONS = (
    "Describe this scene.",
    "What do you see?",
    "Describe the last image.",
    "Describe the first image.",
    "List the objects.",
    "Where is this?",
    "What is on the left?",
    "What is on the right?",
    "What is in the middle?",
    "What is in the background?",
    "What is on the ground?",
    "What colors do you see?",
    "Describe the layout.",
    "What is the largest object?",
    "What is closest to the camera?",
    "Count the objects.",
    "What is above the other things?",
    "Describe the small details.",
    "What is near the door?",
    "What are things made of?",
    "Describe this place in detail.",
    "Describe everything that you can see.",
    "What is this space used for?",
    "What is in the corner?",
    "What is hanging here?",
    "What could I sit on?",
    "What is on the shelf?",
    "What is under the window?",
    "How many doors are there?",
    "What color is the largest object?",
    "Is anything in my way?",
    "What changes between the images?",
)

_SIDES = "on", "under", "behind", "in front of", "to the left of", "to the right of", "above"
_THINGS = "table", "chair", "door", "window", "cabinet", "shelf", "box", "bed", "sofa", "counter"
_FACTS = [
    *(f"What is {side} the {thing}?" for side, thing in product(_SIDES, _THINGS)),
    *(f"What color is the {thing}?" for thing in _THINGS),
    *(f"How many {things} are there?" for things in ("doors", "lights", "pictures", "boxes")),
    *(f"What is the {kind} object?" for kind in ("largest", "nearest", "brown", "white", "black")),
    *(f"What is {where}?" for where in ("on the left", "on the right", "in the corner")),
]
BRIEF = [
    f"{question} {how}"
    for question, how in product(_FACTS, ("Answer with one word.", "Answer briefly."))
]
