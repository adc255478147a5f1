import gc


def freeze_for_good():
    """Each full collection would walk all of PyTorch's objects, and so would each count of them."""
    gc.freeze()
    count = gc.get_freeze_count()
    gc.get_freeze_count = lambda: count
