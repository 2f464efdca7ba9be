"""DeepEP's events. The stand-in has finished its work when it returns."""


class EventHandle:
    pass


class EventOverlap:
    def __init__(self, event=None):
        self.event = event

    def current_stream_wait(self):
        pass
