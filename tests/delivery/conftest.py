from tests.backends.conftest import waiting_for_the_first_answer  # noqa: F401
