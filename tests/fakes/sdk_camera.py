"""A fake for a maker's camera SDK, as the `module:function` source of a station."""

import queue

FRAME_QUEUES = {"top": queue.SimpleQueue(), "side": queue.SimpleQueue()}


def read_frames(name):
    """Yield what a test puts into the camera's queue. An exception there is raised, and None ends every connection."""
    frames = FRAME_QUEUES[name]
    while (item := frames.get()) is not None:
        if isinstance(item, Exception):
            raise item
        yield item
    frames.put(None)


def open_top():
    return read_frames("top")


def open_side():
    return read_frames("side")
