"""Objects and measurements, from exact boxes in a room that is known exactly.

The real detector is tested through the server, and the code around it here.
"""

from functools import cache
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForZeroShotObjectDetection, AutoProcessor

from merge3d.capture.sequence import FrameList
from merge3d.capture.surfaces import level_axes
from merge3d.encoder import Encoder
from merge3d.errors import NotFoundError
from merge3d.index.objects import views
from merge3d.index.objects.detector import BOXES, Detector, DetectorPreprocessor
from merge3d.index.objects.joining import join_by_looks, join_in_world
from merge3d.index.objects.measuring import Measurer
from merge3d.index.objects.names import plural, singular
from merge3d.index.objects.questions import read_questions, wants_only_the_measurement
from merge3d.index.objects.survey import Sighting, Survey
from merge3d.index.objects.thing import Thing
from merge3d.layers.steps import finish
from tests.library.test_check import good, sent, stored
from tests.support import captures
from tests.support.calls import picture
from tests.support.captures import project
from tests.support.clip import write_owl

AXES = level_axes([0, 1, 0])
BOUNDS = {  # in the world
    "sofa": [[-1.45, 0, -2.95], [1.45, 1.05, -1.97]],
    "table": [[-0.7, 0, -1.1], [0.7, 0.48, -0.4]],
    "lamp": [[-2.42, 0, -2.72], [-1.98, 1.85, -2.28]],
    "picture": [[-0.75, 1.4, -3], [0.75, 2.3, -2.95]],
}


@cache
def room(quarters=0):
    shots = [captures.measure(angle, 240, 180) for angle in (-0.7, -0.3, 0.1, 0.4, 0.7)]
    return shots, FrameList(stored([sent(shot, quarters, "y") for shot in shots]))


def box_of(shot, name):
    corners = [project(shot, point) for point in product(*zip(*BOUNDS[name], strict=True))]
    box = np.concatenate([np.min(corners, 0), np.max(corners, 0)]) + 0.5
    return (box / np.tile(shot.image.size, 2)).clip(0, 1).astype(np.float32)


def sightings_of(*names):
    """The table stands in front of the sofa."""
    found = []
    for (number, name), (index, shot) in product(enumerate(names), enumerate(room()[0])):
        others = np.reshape([box_of(shot, "table")] * (name == "sofa"), (-1, 4))
        found.append(
            Sighting(
                index, [*BOUNDS].index(name), 0.5, box_of(shot, name), torch.eye(4)[number], others
            )
        )
    return [each for each in found if np.ptp(each.box[::2]) > 0.03]


@cache
def things(name, quarters=0, holes=()):
    frames = room(quarters)[1].frames(range(5))
    groups = join_in_world(
        sightings_of(name), lambda i: None if i in holes else frames[i].read_depth(), AXES
    )
    return [Thing.of(name, 0.5, group, frames) for group in groups]


@pytest.mark.parametrize("name", BOUNDS)
def test_an_object_has_its_own_size_without_the_floor_and_the_walls(name):
    (thing,), (low, high) = things(name), np.array(BOUNDS[name])
    (x, height, z), centre = high - low, (low + high) / 2
    assert thing.size == pytest.approx([max(x, z), min(x, z), height], abs=0.16)
    assert thing.point == pytest.approx(centre, abs=0.12) and thing.bbox_3d[:3] == thing.point


def test_sideways_frames_and_a_view_with_no_depth_change_little():
    (level,), (turned,), (holed,) = things("table"), things("table", 1), things("table", 0, (0,))
    assert turned.size == pytest.approx(level.size, abs=0.03)
    assert turned.bbox_2d[::2] == pytest.approx(level.bbox_2d[1::2], abs=0.11)
    assert holed.size == pytest.approx(level.size, abs=0.05) and holed.seen == [1, 2, 3, 4]


def test_two_things_of_one_name_are_two_with_metres_and_without():
    frames, both = room()[1].frames(range(5)), sightings_of("table", "picture")
    for groups in join_in_world(both, lambda i: frames[i].read_depth(), AXES), join_by_looks(both):
        assert [{each.number for each in group.sightings} for group in groups] == [{1}, {3}]
    flat = Thing.of("table", 0.5, groups[0], frames)
    assert (flat.point, flat.size, flat.bbox_3d, len(flat.seen)) == (None, None, None, 5)
    with pytest.raises(NotFoundError, match="no depth"):
        flat.gap_to(flat)


@pytest.mark.parametrize(
    ("question", "told"),
    [
        ("How far is the sofa from the table?", "The sofa is 0.8"),
        ("What's the gap between table and lamp in feet?", "feet from the lamp"),
        ("How far away is the picture?", "The picture is 4.2 m from the camera"),
        ("How tall is the lamp?", "The lamp is 1.8 m tall."),
        ("How wide is the picture?", "The picture is 1.5 m wide."),
        ("Which is taller, the table or the sofa?", "The sofa is taller."),
        ("How many sofas are there?", "There is 1 sofa."),
        ("How many pianos do you see?", "There are 0 pianos."),
        ("How many tables are next to the lamp?", "There are 0 tables on or by the lamp."),
        ("Which is closer to the lamp, the table or the sofa?", "The sofa is closest to the lamp."),
        ("What is farthest from the table?\nA. sofa\nB. picture", "The picture is farthest"),
        ("Standing by the table and facing the sofa, is the lamp left or right?", "to the left"),
        ("Standing by the sofa and facing the table, is the lamp left or right?", "to the right"),
        ("How far is the piano from the sofa?", "No piano was found"),
    ],
)
def test_a_question_gets_its_fact(question, told):
    def find(scene, text, cancelled):
        return things(singular(text)) if singular(text) in BOUNDS else []

    (asked,) = read_questions([question])
    facts = Measurer(SimpleNamespace(find=find), room()[1], asked, None).measure()
    assert told in facts[-1]["text"]


@pytest.mark.parametrize(
    ("turns", "kind", "labels"),
    [
        (["distance from sofa to sink"], "distance", ["sofa", "sink"]),
        (
            ["How many metres separate the trash can and the chest of drawers?"],
            "distance",
            ["trash can", "chest of drawers"],
        ),
        (
            ["From the closest point of each, what is the distance between the bed and the tv?"],
            "distance",
            ["bed", "tv"],
        ),
        (["I see a sofa and a sink. How far apart are they?"], "distance", ["sofa", "sink"]),
        (["How far am I from the door?"], "distance", ["camera", "door"]),
        (
            ["How far is the sofa from the sink?", "And from the door?"],
            "distance",
            ["sofa", "door"],
        ),
        (["What colour is the tall plant?", "How tall is it?"], "size", ["tall plant"]),
        (["How tall is the sofa?", "And what colour is the lamp?"], None, None),
        (["What colour is the chair closest to the door?"], None, None),
        (["How many legs does the table have?"], None, None),
        (["How long is the video?"], None, None),
        (["How far is the sofa from the wall?"], None, None),
        (["What is between the sofa and the lamp?"], None, None),
    ],
)
def test_what_a_question_wants_measured(turns, kind, labels):
    asked = read_questions(turns)[-1]
    assert asked.kind == kind and (not kind or [each.label for each in asked.things] == labels)


def test_a_question_that_asks_for_more_is_answered_freely():
    assert wants_only_the_measurement("Could you say how far the bed and the tv are apart?")
    for more in "Is it over 2 m away?", "How far, and what is it?", "How far?\nA. 1 m\nB. 2 m":
        assert not wants_only_the_measurement(more)


def test_names_in_both_numbers():
    many = ["red chairs", "shelves", "benches", "people", "stairs", "chests of drawers"]
    assert list(map(singular, many)) == [
        "red chair",
        "shelf",
        "bench",
        "person",
        "stairs",
        "chest of drawers",
    ]
    assert list(map(plural, ["box", "chair", "chairs"])) == ["boxes", "chairs", "chairs"]


def test_views_are_spread_and_an_append_only_adds_to_them():
    frames = dict(enumerate(frame for frame in good() for _ in range(3)))
    whole, grown = views.extend(views.Choice(), frames), views.Choice()
    for index, frame in frames.items():
        grown = views.extend(grown, {index: frame})
    assert whole.views == grown.views and 6 <= len(whole.views) <= 12
    assert not [index for index in whole.views if index % 3]


@pytest.mark.parametrize("family", ["OwlViT", "Owlv2"])
@torch.inference_mode()
def test_boxes_and_scores_equal_transformers(tmp_path, family):
    path, image = str(write_owl(tmp_path, family)), picture(size=(60, 30))
    preprocessor, detector = DetectorPreprocessor(path), Detector(path, "cpu", torch.float32)
    rows = finish(detector(preprocessor.image(image))).view(1, BOXES, -1)
    query = finish(detector(preprocessor.texts(["sofa"]))).float()
    survey = Survey.of({0: SimpleNamespace(size=image.size)}, rows, preprocessor.pads, None, query)
    processor = AutoProcessor.from_pretrained(path)
    inputs = preprocessor.texts(["sofa"]) | preprocessor.image(image)
    outputs = AutoModelForZeroShotObjectDetection.from_pretrained(path)(**inputs)
    (theirs,) = processor.post_process_grounded_object_detection(outputs, -1, [(30, 60)])
    boxes = (theirs["boxes"] / torch.tensor([60, 30, 60, 30])).clamp(0, 1)
    ours = torch.cat([survey.boxes[0], survey.scores(query)[0]], dim=1)
    wanted = torch.cat([boxes, theirs["scores"][:, None]], dim=1)[
        (boxes[:, 2:] > boxes[:, :2] + 0.01).all(1)
    ]
    assert len(wanted) and torch.cdist(wanted, ours).amin(1).max() < 0.02


def test_the_library_has_it_all(tiny_encoder, clip_path, owl_path, tmp_path):
    (words := tmp_path / "words.txt").write_text("\ufeffThe Sofa\r\n\r\nlamp\r\n")
    models = {"index_model": str(clip_path), "detector_model": str(owl_path)}
    encoder = Encoder(tiny_encoder.backbone, **models, vocabulary=str(words))
    captures.native(folder := tmp_path / "room", captures.views())
    assert {thing.label for thing in encoder.objects(folder)} <= {"sofa", "lamp"}
    (fact,) = encoder.measure(folder, "How many lamps are there?")
    assert fact["objects"] == [thing.facts() for thing in encoder.objects(folder, "a lamp")]
    with pytest.raises(NotFoundError, match="not found"):
        encoder.distance(folder, "lamp", "lamp@00000000.1")
    with pytest.raises(NotFoundError, match="no metres"):
        encoder.distance(folder / "frames", "lamp", "sofa")
