def cover(signals, count):
    from merge3d.methods import randomzip

    return randomzip(signals.key_2d, count, 77)
