"""The order of an encoder's work, a step at a time, on tiny VG-LLM."""

import io
import pickle
import threading
import time
from copy import copy
from dataclasses import replace
from itertools import count

import pytest
import torch

from merge3d.encoder import Encoder
from merge3d.layers.lanes import Aside
from merge3d.options import Options
from merge3d_server.encoding import wire
from merge3d_server.encoding.queue import Queue
from tests.support.calls import Tally, picture

OPTIONS = Options(retention=0.3)


class Desk:
    """A queue, with what it has answered and counted."""

    def __init__(self, backbone, cache_bytes=2**30, batch=1):
        self.backbone, self.tally, self.done = copy(backbone), Tally(), {}
        self.backbone.batch = batch
        encoder = Encoder(self.backbone, cache_bytes, self.tally)
        self.queue, self.jobs, self.failed = Queue(encoder, self._note), [], {}

    def _note(self, result):
        if isinstance(result, wire.Done):
            self.done[result.number] = result.merged
        else:
            self.failed[result.number] = result.reason

    def add(self, seeds, options=OPTIONS, background=False, height=56):
        layout = self.backbone.layout
        scene = layout.scene([layout.prepare(picture(seed, (518, height))) for seed in seeds])
        self.jobs.append(job := wire.Job(len(self.jobs), scene, options, background))
        self.queue.add(job, time.perf_counter())
        return job.number

    def run(self, until=lambda: False):
        while self.queue and not until():
            self.queue.step()

    def assert_each_equals_its_lone_run(self):
        lone = Encoder(self.backbone, 0)
        for number, merged in self.done.items():
            job = self.jobs[number]
            wanted = lone.merge(lone.signals(job.scene, job.options), job.options)
            assert torch.equal(merged.plan.assignment, wanted.plan.assignment)
            torch.testing.assert_close(merged.tokens, wanted.tokens, atol=1e-4, rtol=0)


@pytest.fixture
def desk(tiny_encoder):
    desk = Desk(tiny_encoder.backbone)
    yield desk
    desk.assert_each_equals_its_lone_run()


@pytest.mark.parametrize("encoded", [1, 24], ids=["between frames", "in the cross-frame stage"])
def test_a_known_and_a_small_scene_pass_a_large_one(desk, encoded):
    desk.add([100, 101])
    desk.run()
    large = desk.add(range(24))
    desk.run(until=lambda: desk.tally["frames_encoded"] == 2 + encoded)
    small, known = desk.add([200]), desk.add([100, 101], Options(retention=0.1))
    desk.run()
    assert list(desk.done)[1:] == [known, small, large]
    assert desk.tally["frames_encoded"] == 27


def test_a_flood_of_small_scenes_does_not_starve_a_large_one(tiny_encoder):
    desk, seeds = Desk(tiny_encoder.backbone), count(100)
    large = desk.add(range(4))
    while large not in desk.done:
        while len(desk.queue) < 3:
            desk.add([next(seeds)])
        desk.queue.step()
        assert len(desk.done) < 1000
    assert len(desk.done) > 1


def test_requests_for_one_scene_share_its_encoding_even_with_no_cache(tiny_encoder):
    desk = Desk(tiny_encoder.backbone, cache_bytes=0)
    first = desk.add([0, 1, 2])
    desk.run(until=lambda: desk.tally["frames_encoded"] == 1)
    others = [desk.add([0, 1, 2], Options(retention=r)) for r in (0.1, 0.5)]
    desk.queue.remove(first)
    desk.run()
    assert list(desk.done) == others
    assert (desk.tally["frames_encoded"], desk.tally["scenes_encoded"]) == (3, 1)
    desk.assert_each_equals_its_lone_run()


def test_frames_of_different_requests_share_a_batch(tiny_encoder):
    desk, sizes = Desk(tiny_encoder.backbone, batch=16), []
    tower = desk.backbone.tower
    desk.backbone.tower = lambda pixels, share: sizes.append(len(pixels)) or tower(pixels, share)
    for seeds in ([0, 1], [1, 2], [3, 4]):
        desk.add(seeds)
    desk.add([5, 6], height=84)
    desk.add([7], height=112)
    desk.run()
    assert (sorted(sizes), len(desk.done)) == ([1, 2, 5], 5)
    desk.assert_each_equals_its_lone_run()


def test_a_cancelled_scene_takes_no_further_step_and_keeps_its_frames(desk):
    number = desk.add(range(6))
    desk.run(until=lambda: desk.tally["frames_encoded"] == 2)
    desk.queue.remove(number)
    assert not desk.queue
    desk.add(range(6))
    desk.run()
    assert (list(desk.done), desk.tally["frames_encoded"]) == ([1], 6)


def test_an_exception_fails_only_the_jobs_whose_work_raised_it(desk):
    sharing = desk.add([0, 1]), desk.add([0, 1], Options(retention=0.5, method="merge3d-tuned"))
    layout = desk.backbone.layout
    scene = layout.scene([layout.prepare(picture(9, (518, 56)))])
    two_channels = replace(scene, views=(scene.views[0][:2],))
    for number, broken in (100, two_channels), (101, replace(scene, digests=())):
        desk.queue.add(wire.Job(number, broken, OPTIONS), time.perf_counter())
    later = desk.add([2])
    desk.run()
    assert (set(desk.done), set(desk.failed)) == ({sharing[0], later}, {sharing[1], 100, 101})
    assert "needs a merger" in desk.failed[sharing[1]]


def test_an_upload_waits_for_every_request(desk):
    upload, request = desk.add([100], background=True), desk.add(range(6))
    desk.run()
    assert list(desk.done) == [request, upload]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.long])
def test_tensors_cross_the_wire_whole(dtype):
    sent, file = (100 * torch.randn(5, 3)).to(dtype).T, io.BytesIO()
    wire.send(file, sent)
    torch.testing.assert_close(pickle.loads(file.getvalue()), sent, atol=0, rtol=0)


def send_early(desk, number, seeds, frames, options=OPTIONS):
    layout = desk.backbone.layout
    scene = layout.scene([layout.prepare(picture(seed, (518, 56))) for seed in seeds])
    desk.queue.add(wire.Early(number, scene, options, frames), time.perf_counter())


@pytest.mark.parametrize("steps", [0, 3, 10**6])
@pytest.mark.parametrize("budget", [1, 0.5])
def test_frames_that_came_early_are_neither_sent_nor_encoded_again(tiny_encoder, steps, budget):
    desk, options = Desk(tiny_encoder.backbone, cache_bytes=0), Options(encoder_retention=budget)
    for seeds in [0], [1, 2]:
        send_early(desk, 0, seeds, 5, options)
        done = count()
        desk.run(until=lambda done=done: next(done) >= steps)
    if steps > 3 and budget == 1:
        assert desk.tally["frames_encoded"] == 3
    layout = desk.backbone.layout
    scene = layout.scene([layout.prepare(picture(seed, (518, 56))) for seed in range(5)])
    desk.jobs.append(wire.Job(0, scene, options))
    light = replace(scene, views=(*[torch.empty(0)] * 3, *scene.views[3:]))
    desk.queue.add(wire.Job(0, light, options), time.perf_counter())
    desk.run()
    assert list(desk.done) == [0] and desk.tally["frames_encoded"] <= 5
    assert not desk.tally["frame_cache_hits"]
    desk.assert_each_equals_its_lone_run()


def test_early_frames_that_are_then_padded_otherwise_are_encoded_anew(desk):
    send_early(desk, 0, [0, 1, 2], 4)
    desk.queue.step()
    layout, sizes = desk.backbone.layout, [(518, 56)] * 3 + [(518, 84)]
    scene = layout.scene([layout.prepare(picture(*each)) for each in enumerate(sizes)])
    desk.jobs.append(wire.Job(0, scene, OPTIONS))
    desk.queue.add(desk.jobs[0], time.perf_counter())
    desk.run()
    assert list(desk.done) == [0]


def test_early_frames_go_when_their_request_does(desk):
    send_early(desk, 7, [0, 1], 8)
    desk.queue.step()
    desk.queue.remove(7)
    assert not desk.queue and not desk.queue._early


def test_as_on_a_gpu_the_next_scene_is_encoded_during_a_merge(desk, monkeypatch):
    encoder, second_is_encoded = desk.queue._encoder, threading.Event()
    desk.queue._aside, merge = Aside(torch.device("cpu")), encoder.merge

    def slow_merge(*given):
        assert second_is_encoded.wait(60)
        return merge(*given)

    monkeypatch.setattr(encoder, "merge", slow_merge)
    desk.add([0])
    desk.add([1])
    desk.run(until=lambda: desk.tally["scenes_encoded"] == 2)
    assert not desk.done
    second_is_encoded.set()
    desk.run()
    assert list(desk.done) == [0, 1]
