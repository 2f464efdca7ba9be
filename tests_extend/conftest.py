from hypothesis import settings

from tests_extend.ranks import close_pools

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_sessionfinish():
    close_pools()
