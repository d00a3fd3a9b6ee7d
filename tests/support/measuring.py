"""Captures stored with no server, and their distances."""

import math

from merge3d.capture.archive import Archive
from merge3d.capture.formats import read_files
from merge3d.capture.formats.reading import CaptureOptions, Reading
from merge3d.capture.locate import locate_pixel
from merge3d.capture.reader import Reader
from merge3d.capture.sent import opened
from merge3d.media.limits import Limits

READER = Reader(None, Limits(), 0)


def frames_of(source, notes=None, **stated):
    reading = Reading(CaptureOptions(**stated), note=([] if notes is None else notes).append)
    return READER.to_store(opened(read_files(source, reading)), prepare=False)


def archive_of(*writes):
    archive = Archive()
    archive.create(None)
    for frames in writes:
        archive.append(frames, lambda nbytes: None)
    return archive


def worst_error(locate, truth):
    """In metres, of a distance and of a point that two frames see. `truth` is one of `kinds`."""
    a, b, again = (locate(truth[n]["frame"], truth[n]["pixel"]) for n in ("a", "b", "a_again"))
    return max(abs(math.dist(a, b) - truth["metres"]), math.dist(a, again))


def error_of(archive, truth):
    frames = archive.frames()
    return worst_error(lambda i, at: locate_pixel(frames[i].read_depth(), at)["point"], truth)
