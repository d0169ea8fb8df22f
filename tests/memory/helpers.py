TOPICS = [("dog", "puppy", "hound"), ("car", "automobile", "sedan"), ("tea", "drink", "oolong")]


def topics(texts):
    """An embedder that knows a few synonyms."""
    return [[sum(word in text.lower() for word in topic) for topic in TOPICS] for text in texts]


def contents(entries):
    return [entry.content for entry in entries]


def all_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
