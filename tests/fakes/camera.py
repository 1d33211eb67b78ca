"""A fake for `cv2.VideoCapture`."""

import time


class FakeCamera:
    """Each connection gives the next list of frames, and then fails every read. After the last, none opens."""

    def __init__(self, *connections, period=0.0):
        self._connections, self._period = iter(connections), period
        self.opened, self.released, self.properties = [], 0, {}

    def __call__(self, *arguments):
        self.opened.append(arguments)
        frames = next(self._connections, None)
        self._frames = None if frames is None else iter(frames)
        return self

    def isOpened(self):
        return self._frames is not None

    def read(self):
        time.sleep(self._period)
        frame = next(self._frames, None)
        return frame is not None, None if frame is None else frame.copy()

    def set(self, property_id, value):
        self.properties[property_id] = value

    def release(self):
        self.released += 1
