"""Our share of /metrics."""

from prometheus_client import Counter, Gauge, Histogram

STAGES = ("decode", "preprocess", "2d", "3d", "merge")
BUCKETS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)

_COUNTERS = {
    name: Counter(f"merge3d_{name}", description)
    for name, description in {
        "visual_tokens_before": "Visual tokens of accepted requests, before merging.",
        "visual_tokens_after": "Visual tokens of accepted requests, after merging.",
        "frames_decoded": "Frames decoded from files.",
        "decode_cache_hits": "Frames whose file had been decoded before.",
        "frames_encoded": "Frames that went through the per-frame encoders.",
        "frame_cache_hits": "Frames of a new scene whose per-frame encoding was reused.",
        "frames_indexed": "Frames that the index's model gave a vector.",
        "scenes_encoded": "Scenes that went through the cross-frame stage.",
        "scene_cache_hits": "Scenes merged again with no encoder run.",
        "encoder_restarts": "Encoder processes started in place of one that had stopped.",
    }.items()
}
_TOTAL = Counter("merge3d_stage_seconds", "Time by stage.", ["stage"])
_EACH = Histogram(
    "merge3d_stage_duration_seconds", "One run of a stage.", ["stage"], buckets=BUCKETS
)
_STAGES = {stage: (_TOTAL.labels(stage), _EACH.labels(stage)) for stage in STAGES}
_WAIT = Histogram("merge3d_queue_wait_seconds", "A request's wait for an encoder.", buckets=BUCKETS)
PREPARING = Gauge("merge3d_scenes_preparing", "Stored scenes with idle work left to do.")
CACHE_BYTES = Gauge("merge3d_cache_bytes", "Bytes held.", ["cache"])


def report(name: str, amount: float) -> None:
    if name == "queue_wait":
        _WAIT.observe(amount)
    elif name in _STAGES:
        total, each = _STAGES[name]
        total.inc(amount)
        each.observe(amount)
    else:
        _COUNTERS[name].inc(amount)
