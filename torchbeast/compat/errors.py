"""The exceptions of `libtorchbeast`."""


class ClosedBatchingQueue(Exception):
    pass


class AsyncError(Exception):
    pass
