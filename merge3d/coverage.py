def cover(signals, count):
    raise NotImplementedError
