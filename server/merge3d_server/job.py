"""What the API process asks a worker to do with a scene's pixels."""

from pydantic import BaseModel

from merge3d.options import Options


class Job(BaseModel):
    digests: tuple[str, ...]
    options: Options
    ids: list[int] = []  # the prompt from the first frame's marker to the last one's
    profiling: bool = False  # start-up's dummy scene, which stays out of the cache
