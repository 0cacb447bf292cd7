"""Uses a node through Django's Redis cache backend, with its default settings.

usage: django_cache.py HOST PORT
"""

import os
import sys
import time

import redis
from django.conf import settings  # type: ignore[import-untyped]
from django.core.cache import cache  # type: ignore[import-untyped]

URL = f"redis://{sys.argv[1]}:{sys.argv[2]}"
BACKEND = "django.core.cache.backends.redis.RedisCache"
settings.configure(CACHES={"default": {"BACKEND": BACKEND, "LOCATION": URL}})
plain = redis.from_url(URL)

page = {"body": os.urandom(100_000)}
cache.set("page", page)
assert cache.get("page") == page and cache.has_key("page")
assert plain.ttl(cache.make_key("page")) in range(200, 301)
assert not cache.add("page", 1) and cache.add("count", 1)
assert cache.get_or_set("made", lambda: "once") == "once"
assert cache.get_many(["count", "none", "made"]) == {"count": 1, "made": "once"}
assert cache.touch("page", None) and plain.ttl(cache.make_key("page")) == -1
assert cache.delete("made") and not cache.delete("made")

cache.set("brief", page, timeout=1)
assert cache.touch("count", 1)
time.sleep(1.1)
assert cache.get_many(["brief", "count", "page"]) == {"page": page}
cache.delete_many(["page", "none"])
assert plain.dbsize() == 0
print("done")
