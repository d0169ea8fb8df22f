import random

import pytest

from crewai_py.memory import ChromaStore, InMemoryStore, Memory, MemoryEntry, SQLiteStore
from tests.memory.helpers import contents, topics

ANSWERS = {
    "What are the refund policies?": "Our policy on a refund is thirty days.",
    "Where were Ann's boxes shipped?": "We ship each box to Oslo.",
    "Who runs IT?": "IT is on the third floor.",
    "the who": "The Who",
    "car": "Two cars are parked outside.",
    "children": "One child is free of charge.",
    "ERR_4711": "It failed with err-4711.",
    "他住在哪个城市？北京吗": "小明住在北京，喜欢喝茶。",
    "猫": "她养了一只黑猫。",
    "iphone": "我买了iPhone手机",
    "ｺｰﾋｰ": "田中さんは毎朝コーヒーを飲みます。",
    "회의는 언제": "회의가 월요일에 있습니다",
    "กาแฟ": "ฉันชอบดื่มกาแฟตอนเช้า",
    "اين المدرسة": "ذهبَ أحمد إلى مَدْرَسَة جديدة",
    "2031": "سنة ٢٠٣١",
    "किताबों": "राम की किताब मेज़ पर है।",
    "КНИГИ о Москве": "Книга лежит в музее, Москва.",
    "елка": "Ёлка стоит дома",
    "creme brulee": "Crème brûlée, s'il vous plaît.",
    "STRASSE Zu\u0308rich": "Die Straße in Zürich",
    "lodz": "Pociąg do Łódź",
    "ΟΔΟΣ": "Η οδός είναι κλειστή",
    "שלום": "שָׁלוֹם לכולם",
}
OTHERS = ["What is it that they are, and where were you?", "Take care of the plane.", "कातिब"]


def test_questions_find_their_answers_in_any_script(store):
    memory = Memory(store)
    memory.save(map(MemoryEntry, [*ANSWERS.values(), *OTHERS]))
    assert {query: contents(memory.recall(query, limit=1)) for query in ANSWERS} == {
        query: [answer] for query, answer in ANSWERS.items()
    }
    assert len(memory.recall("car")) == len(memory.recall("किताब")) == 1


def test_a_query_is_text_and_never_syntax(store):
    memory = Memory(store)
    memory.save(map(MemoryEntry, ["brass lamp", "lampshade"]))
    for query in [
        '"lamp',
        "lamp*",
        "NOT lamp",
        "-lamp",
        "x:lamp",
        "NEAR(lamp",
        "lamp'; --",
        "lamp%",
    ]:
        assert contents(memory.recall(query)) == ["brass lamp"]


def test_a_whole_task_description_finds_what_is_particular_to_it(store):
    memory, common = Memory(store), [f"word{n}" for n in range(100)]
    memory.save(MemoryEntry(" ".join(common)) for _ in range(50))
    memory.remember("Globex pays late.")
    task = f"Write the report. {' '.join(common * 20)} The customer is Globex."
    assert contents(memory.recall(task, limit=1)) == ["Globex pays late."]


def test_another_scope_does_not_change_the_scores(store):
    memory = Memory(store)
    memory.save(map(MemoryEntry, ["brass lamp", "brass desk", "old oak lamp"]))
    before = [(hit.id, hit.score) for hit in memory.recall("oak brass")]
    memory.save((MemoryEntry("oak " * 50) for _ in range(100)), scope="other")
    assert [(hit.id, hit.score) for hit in memory.recall("oak brass")] == before


@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 3))])
def test_the_two_indexes_rank_alike_after_any_writes(tmp_path, seed):
    chance, stores = random.Random(seed), [InMemoryStore(), SQLiteStore(tmp_path / "m")]

    def text():
        return " ".join(chance.choices(["oak", "lamps", "desk", "北京", "the", "é", "?"], k=3))

    for _ in range(40 * seed**2):
        source, id = chance.choice("abcdef"), str(chance.randrange(40))
        entries = [MemoryEntry(text(), id=str(chance.randrange(40)), source=source) for _ in "abc"]
        terms, replace = MemoryEntry(text()).terms(), chance.choice([[], [source]])
        results = []
        for store in stores:
            store.save("s", entries, replace=replace)
            store.delete("s", ids=[id])
            results.append({hit.id: round(hit.score, 9) for hit in store.search("s", terms, 99)})
        assert results[0] == results[1]
        assert stores[0].entries("s") == stores[1].entries("s")


def test_any_text_gives_terms_that_a_store_can_keep():
    chance = random.Random(6)
    for _ in range(1000):
        top = chance.choice([0x80, 0x1100, 0x10000, 0x110000])
        text = "lamp " + "".join(chr(chance.randrange(top)) for _ in range(20))
        terms = MemoryEntry(text).terms()
        assert terms[0] == "lamp"
        assert " ".join(terms).encode().decode().split() == terms
    assert len(MemoryEntry("ก" + "\u0e48" * 20_000 + " " + "a" * 20_000).terms()) < 20_002


@pytest.mark.slow
def test_old_and_new_entries_of_a_large_scope_are_found_and_forgotten(store):
    memory = Memory(store)
    k = 200 if isinstance(store, ChromaStore) else 1000  # Enough for several of its pages.
    numbers = range(15 * k)
    memory.save(MemoryEntry(f"lamp n{n}", id=str(n), source=str(n // (3 * k))) for n in numbers)
    assert memory.forget(source="1") + memory.forget(source="2") == 6 * k
    assert memory.forget(str(14 * k)) == 1
    hits = memory.recall(f"lamp n5 n{5 * k} n{9 * k} n{14 * k} n{13 * k}", limit=4)
    assert [int(hit.id) for hit in hits] == [13 * k, 9 * k, 5, 15 * k - 1]


def test_a_limit_beyond_any_count_gives_all(store):
    memory = Memory(store, embedder=topics, limit=10**30)
    memory.save([MemoryEntry("hound"), MemoryEntry("puppy", id="p")])
    for query in ("", "hound puppy"):
        assert contents(memory.recall(query, exclude=["p"])) == ["hound"]


def test_where_finds_an_entry_behind_any_number_of_better_ones():
    memory = Memory()
    memory.remember("An old note about tea, and much else.", metadata={"kind": "old"})
    memory.save(MemoryEntry("Tea.") for _ in range(300))
    for query in ("tea", ""):
        [found] = memory.recall(query, limit=1, where=lambda entry: entry.metadata)
        assert found.metadata == {"kind": "old"}
