"""For the processes that tests start. Collecting garbage is a quarter of their imports' time."""

import gc

gc.set_threshold(100_000)
