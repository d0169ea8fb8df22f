"""How often recall finds the answer: python3 -m tests.benchmarks.memory_quality FOLDER

FOLDER holds the xquad.*.json files of github.com/google-deepmind/xquad and, in locomo/, the ten
conversations of github.com/snap-research/locomo, a file each. The part with vectors needs
onnxruntime, tokenizers<1 and huggingface_hub, and downloads all-MiniLM-L6-v2.
"""

import functools
import json
import re
import statistics
import sys
from pathlib import Path

from crewai_py.memory import Memory, MemoryEntry

MODEL = "Xenova/all-MiniLM-L6-v2"


def xquad(folder, language):
    """One collection: texts by id, and questions with the ids that answer them."""
    articles = json.loads((folder / f"xquad.{language}.json").read_bytes())["data"]
    paragraphs = list(enumerate(each for article in articles for each in article["paragraphs"]))
    questions = [(qa["question"], {str(n)}) for n, each in paragraphs for qa in each["qas"]]
    return [({str(n): each["context"] for n, each in paragraphs}, questions)]


def locomo(folder, part):
    """A collection for each conversation, with an entry for each turn."""
    for path in sorted((folder / "locomo").glob("*.json"))[part]:
        talk = json.loads(path.read_bytes())
        turns = [turn for key in talk if re.fullmatch(r"session_\d+", key) for turn in talk[key]]
        texts = {turn["dia_id"]: f"{turn['speaker']}: {turn['text']}" for turn in turns}
        # Category 5 asks about things that were never said.
        asked = [(qa["question"], set(qa["evidence"])) for qa in talk["qa"] if qa["category"] != 5]
        yield texts, [(question, ids) for question, ids in asked if ids & texts.keys()]


def minilm():
    import numpy
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"), options)

    @functools.cache
    def embed(text):
        ids = numpy.array([tokenizer.encode(text).ids])
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        vector = session.run(None, feed)[0][0].mean(axis=0)
        return vector / numpy.linalg.norm(vector)

    return lambda texts: [embed(text) for text in texts]


def measure(name, collections, embedder=None):
    ranks = {}
    for texts, questions in collections:
        memory = Memory(embedder=embedder, scope="all")
        memory.save(MemoryEntry(text, id=id) for id, text in texts.items())
        for question, answers in questions:
            found = {"text": Memory(memory.store, scope="all").recall(question, max_chars=10**6)}
            if embedder:
                found["vectors"] = memory.store.nearest("all", embedder([question])[0].tolist(), 8)
                found["both"] = memory.recall(question, max_chars=10**6)
            for way, hits in found.items():
                rank = next((n for n, hit in enumerate(hits, 1) if hit.id in answers), None)
                ranks.setdefault(way, []).append(1 / rank if rank else 0)
    for way, each in ranks.items():
        within, mean = statistics.mean(map(bool, each)), statistics.mean(each)
        print(f"{name}, {len(each)} questions, {way}: in the top 8 {within:.1%}, MRR {mean:.3f}")


if __name__ == "__main__":
    data = Path(sys.argv[1])
    for language in ("en", "de", "es", "vi", "ru", "ar", "hi", "th", "zh"):
        measure(f"XQuAD {language}", xquad(data, language))
    model = minilm()
    measure("XQuAD en", xquad(data, "en"), model)
    measure("LoCoMo, first half", locomo(data, slice(5)), model)
    measure("LoCoMo, second half", locomo(data, slice(5, None)), model)
