import time

from tecajax.runtime.prefetch import prefetch_items


def test_items_are_ordered_and_the_buffer_is_bounded():
    produced_jobs = []

    def produce_item(job):
        produced_jobs.append(job)
        return -job

    items = prefetch_items(produce_item, range(1000), workers=3)
    assert [next(items) for _ in range(5)] == [0, -1, -2, -3, -4]
    time.sleep(0.2)
    assert len(produced_jobs) <= 5 + 2 * 3
    assert list(items) == list(range(-5, -1000, -1))
