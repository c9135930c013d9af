import sys
import threading
import time

from trackhub.support.notices import BackgroundThread
from trackhub.support.waiting import Flag


def assert_bears_interruption(action):
    """At each of its lines another thread does the same, as when SIGTERM closes a logger that is being closed."""
    others = []

    def interrupt(frame, event, argument):
        others.append(threading.Thread(target=action, daemon=True))
        others[-1].start()
        others[-1].join(60)
        assert not others[-1].is_alive()
        return interrupt

    before = sys.gettrace()
    sys.settrace(interrupt)
    try:
        action()
    finally:
        sys.settrace(before)
    assert others


def test_a_flag_wakes_its_waiter_and_stays_set_until_it_is_cleared():
    flag = Flag()
    assert not flag.wait(0)
    threading.Timer(0.01, flag.set).start()
    assert flag.wait() and flag.wait(0) and flag.is_set()
    flag.set()
    flag.clear()
    assert not flag.wait(0.01)


def test_setting_a_flag_bears_interruption():
    assert_bears_interruption(Flag().set)


def test_a_thread_is_known_to_have_ended_while_pythons_lock_for_that_is_held():
    thread = BackgroundThread("short", lambda: None)
    thread.start()
    while thread in threading.enumerate():
        time.sleep(0.01)
    with getattr(thread, "_tstate_lock", threading.Lock()):  # Python 3.13 has none.
        assert not thread.is_alive()
        thread.join()
