"""What the routes work with."""

from argparse import Namespace
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

from fastapi import Depends, Request

from merge3d.backbones import family_of
from merge3d.capture.loader import Loader
from merge3d.capture.reader import Reader
from merge3d.index.model import Preprocessor
from merge3d.index.objects.detector import DetectorPreprocessor
from merge3d.index.objects.finder import Finder
from merge3d.index.objects.names import read_vocabulary
from merge3d.index.search import Index
from merge3d.options import Options
from merge3d_server.activity import Activity
from merge3d_server.adapters.api import PromptHook, available_cpu_count
from merge3d_server.api.preparer import Preparer
from merge3d_server.encoding.pool import Pool
from merge3d_server.machine.setup import setup_of
from merge3d_server.metrics import CACHE_BYTES, PREPARING, report
from merge3d_server.prompting.builder import PromptBuilder
from merge3d_server.prompting.media import MediaLoader
from merge3d_server.prompting.urls import Urls
from merge3d_server.settings import MB, Settings
from merge3d_server.store import SceneStore


class Services:
    def __init__(self, state: Any, args: Namespace) -> None:
        model, renderer = state.engine_client.model_config, state.engine_client.renderer
        family = family_of(model.hf_config)
        self.settings = settings = Settings.of(model)
        self.setup = setup_of(args, model)
        self.layout = family.layout(model.hf_config, settings.max_frame_tokens)
        self.encoders: Pool = renderer.encoders
        self.store = SceneStore(settings)
        cache_bytes = settings.frame_cache_mb * MB
        self.reader = Reader(self.layout, settings, cache_bytes, report, available_cpu_count())
        self.loader = Loader(self.reader)
        self.index = self.finder = None
        if settings.index_model:
            parts = Preprocessor(settings.index_model), partial(self.encoders.embed, "index")
            batch = max(4, settings.encoder_batch)
            self.index = Index(*parts, self.reader, self.store.folder, batch, report)
        if self.index and settings.detector_model:
            detector = DetectorPreprocessor(settings.detector_model)
            detect = partial(self.encoders.embed, "detector")
            boxes = Index(detector, detect, self.reader, self.store.folder, settings.encoder_batch)
            vocabulary = read_vocabulary(settings.vocabulary)
            self.finder = Finder(boxes, detector.pads, self.index, self.reader, vocabulary)
        urls = Urls(model.allowed_media_domains or [], model.allowed_local_media_path)
        self.media = MediaLoader(self.loader, self.index, self.store, urls, settings)
        self.prompts = PromptBuilder(self.media, self.layout, renderer, self.finder)
        self.hook = PromptHook(state)
        self.activity = Activity()
        row_bytes = family.row_width(model.hf_config) * model.dtype.itemsize
        on_cpu = self.encoders.handles[0].setup.device.type == "cpu"
        self.preparer = Preparer(self, row_bytes, on_cpu)
        PREPARING.set_function(self.preparer.__len__)
        CACHE_BYTES.labels("encoder").set_function(lambda: self.encoders.cache_bytes)
        CACHE_BYTES.labels("frames").set_function(lambda: self.reader.cache.nbytes)
        CACHE_BYTES.labels("scenes").set_function(lambda: self.store.cache.nbytes)

    def options(self, given: Mapping[str, Any]) -> Options:
        return self.settings.options(given, self.layout)


async def _services(request: Request) -> Services:
    return request.app.state.services


App = Annotated[Services, Depends(_services)]
