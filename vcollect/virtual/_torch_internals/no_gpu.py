import contextlib


@contextlib.contextmanager
def gpu_stand_ins(f):
    yield
