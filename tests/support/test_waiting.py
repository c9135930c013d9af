import sys
import threading

from trackhub.support.waiting import Flag


def test_a_flag_wakes_its_waiter_and_stays_set_until_it_is_cleared():
    flag = Flag()
    assert not flag.wait(0)
    threading.Timer(0.01, flag.set).start()
    assert flag.wait() and flag.wait(0) and flag.is_set()
    flag.set()
    flag.clear()
    assert not flag.wait(0.01)


def test_a_flag_can_be_set_at_any_line_of_setting_it():
    """As when a signal's handler closes a logger, on another thread, that the main thread was closing."""
    flag, has_ended = Flag(), []

    def interrupt(frame, event, argument):
        other = threading.Thread(target=flag.set, daemon=True)
        other.start()
        other.join(60)
        has_ended.append(not other.is_alive())
        return interrupt

    before = sys.gettrace()
    sys.settrace(interrupt)
    try:
        flag.set()
    finally:
        sys.settrace(before)
    assert has_ended and all(has_ended)
