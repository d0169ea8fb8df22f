from tests.support.journals import journal

__all__ = ["journal"]
