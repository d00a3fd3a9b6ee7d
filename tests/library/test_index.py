"""Queries, the choice of focus frames, and the index's file."""

import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from merge3d.capture.cameras import Camera
from merge3d.capture.reader import Reader
from merge3d.capture.sent import SentFile
from merge3d.capture.sequence import FrameList, FrameSequence
from merge3d.encoder import Encoder
from merge3d.errors import InputError
from merge3d.index.focus import _pick
from merge3d.index.model import Embedder, Preprocessor
from merge3d.index.queries import queries_of
from merge3d.index.search import Index
from merge3d.layers.steps import finish
from merge3d.media.limits import Limits
from merge3d.options import Options
from merge3d_server.settings import Settings
from merge3d_server.store import SceneStore
from tests.support.calls import picture
from tests.support.clip import write_clip
from tests.support.samples import encode


@pytest.mark.parametrize(
    ("turns", "things"),
    [
        (["How far is the coffee machine from the sofa?"], ["coffee machine", "sofa"]),
        (["You are a robot. Where is the sink?\nAnswer with a letter."], ["sink"]),
        (["What is on the desk?", "and under it?"], ["desk"]),
        (["Where is the sofa?", "What colour?", "Is the lamp next to it?"], ["lamp", "sofa"]),
        (["Where is the sofa?", "Is there a door?"], ["door"]),
        (["What kind of place is this?"], []),
    ],
)
def test_what_a_question_names(turns, things):
    query = queries_of(turns)[-1]
    assert query.things == things and all(thing in query.whole for thing in things)


def test_a_wall_gets_no_search_of_its_own():
    near, both = queries_of(["What colour is the wall behind the sink?", "Is the cup on the box?"])
    assert (len(near.searches), both.searches[1:]) == (
        1,
        [["a photo of a cup"], ["a photo of a box"]],
    )


def test_any_text_is_a_query_and_no_text_is_none():
    assert [query.whole for query in queries_of(["门在哪里", " ?! ", ""])] == ["门在哪里", "", ""]


def picks(scores, count, facts):
    blank = {"camera": None, "time": None, "no_metres": None, "coarse": b"", "voxels": b""}
    frames = [SimpleNamespace(**blank | each) for each in facts]
    sequence = FrameSequence([FrameList(frames)], [len(frames)])
    return _pick(torch.tensor(scores), torch.eye(len(frames)), sequence, count)


def posed(x, turned=False):
    pose = np.diag([-1.0, 1, -1, 1]) if turned else np.eye(4)
    pose[0, 3] = x
    return {"camera": Camera(1, 1, 0, 0, 1, pose.tolist())}


def test_focus_frames_are_different_views_while_there_are_any():
    scores = [[5.0, 4, 3, 2, 1]]
    places = [posed(0), posed(0.1), posed(0.1, turned=True), posed(0.2), posed(3)]
    assert picks(scores, 4, places) == [0, 2, 4, 1]
    assert picks(scores, 2, [{"time": time} for time in (0, 0.1, 0.2, 5, 9)]) == [0, 3]
    assert picks(scores, 9, [{}] * 5) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("count", [2, 3, 4])
def test_two_things_get_a_frame_each(count):
    whole, first, second = [9.0, 8, 7, 6, 0], [9.0, 8, 7, 6, 0], [0.0, 0, 0, 0, 1]
    assert {0, 4} <= set(picks([whole, first, second], count, [{}] * 5))


class Indexer:
    """As a server that has just started."""

    def __init__(self, model, folder, layout):
        self.store, self.made = SceneStore(Settings(scene_dir=str(folder))), 0
        self.reader = Reader(layout, Limits(), 0)
        self._embedder = Embedder(str(model), torch.device("cpu"), torch.float32, 1)
        self.index = Index(Preprocessor(str(model)), self._embed, self.reader, self.store.folder)

    def _embed(self, inputs, background):
        self.made += len(inputs.get("pixel_values", ()))
        return finish(self._embedder(inputs))

    def frames(self, seeds):
        return self.reader.to_store([SentFile(io.BytesIO(encode(picture(s)))) for s in seeds])

    def search(self):
        archive = self.store.get("lab")
        return self.index.search(FrameSequence([archive], [archive.header().frames]), "door", 99)


def test_the_index_is_made_once_and_can_be_lost_or_damaged(clip_path, tiny_encoder, tmp_path):
    def restarted(model=clip_path):
        return Indexer(model, tmp_path / "scenes", tiny_encoder.backbone.layout)

    def searched(model=clip_path):
        return (server := restarted(model)).search(), server.made

    (first := restarted()).store.add("lab", first.frames([0, 1, 2, 1, 3, 4]))
    wanted, made = searched()
    assert (len(wanted), made, searched()) == (6, 5, (wanted, 0))
    assert [hit.score for hit in wanted] == sorted((hit.score for hit in wanted), reverse=True)
    (file,) = tmp_path.glob("scenes/.index/*")
    content = file.read_bytes()
    for damaged, lost in (content[:-3], 1), (content[:50] + b"!!" + content[52:], 1), (b"junk!", 5):
        file.write_bytes(damaged)
        assert (searched(), searched()) == ((wanted, lost), (wanted, 0))
    file.unlink()
    assert searched() == (wanted, 5)
    assert searched(write_clip(tmp_path / "other", seed=1))[1] == 5
    first.store.append("lab", first.frames([5]))
    assert searched()[1] == 1
    content = file.read_bytes()
    first.store.delete("lab")
    assert not list(file.parent.iterdir())
    first.store.add("lab", first.frames([7, 8]))
    file.write_bytes(content)  # as a server that was still at work on the old scene might
    assert searched()[1] == 2


def test_the_library_searches(tiny_encoder, clip_path, tmp_path):
    for seed in range(5):
        picture(seed).save(tmp_path / f"{seed}.png")
    encoder = Encoder(tiny_encoder.backbone, index_model=str(clip_path))
    hits = encoder.search(tmp_path, "a door", limit=3)
    assert [hit.source for hit in hits] == [f"{hit.index}.png" for hit in hits] and len(hits) == 3
    with pytest.raises(InputError, match="search"):
        encoder.read(tmp_path, Options(focus=2))
