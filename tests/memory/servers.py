"""Stores on real servers. A place is text, so that another process can open the same store."""

import os

from crewai_py import memory
from tests.support import databases

SERVERS = ["postgres", "pgvector", "redis", "chroma"]


def new_place(server):
    if server == "redis":
        return databases.redis().database()
    if server == "chroma":
        return f"{databases.chroma().url}#test-{os.urandom(4).hex()}"
    database = databases.postgres().database()
    if server == "pgvector":  # Off the search path, as some hosts install it.
        database.execute('CREATE SCHEMA "Add ons"; CREATE EXTENSION vector SCHEMA "Add ons"')
    return database.url


def open_store(place):
    place = str(place)
    if place.startswith("postgresql:"):
        return memory.PostgresStore(databases.connector(place))
    if place.startswith("redis"):
        return memory.RedisStore(place)
    url, _, collection = place.partition("#")
    return memory.ChromaStore(url, collection=collection)
