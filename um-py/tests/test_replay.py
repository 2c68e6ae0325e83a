import random

import pytest
from conftest import PAGE, manager_of

import um

TRACE = random.Random(0).choices(range(40), k=1000)


class Lru(um.Policy):
    def __init__(self):
        self.pages = {}

    def insert(self, page):
        self.pages[page] = None

    def hit(self, page):
        self.pages[page] = self.pages.pop(page)

    def remove(self, page):
        del self.pages[page]

    def victim(self, evictable):
        self.evictable = evictable
        return next(filter(evictable, self.pages), None)


@pytest.mark.parametrize("depth", [0, 2])
def test_a_python_policy_matches_the_built_in_one(depth):
    ours, built_in = (um.replay(TRACE, policy, [10, "50%"], depth=depth) for policy in (Lru, "lru"))
    assert [(o.policy, o.capacity) for o in ours] == [("Lru", 10), ("Lru", 20)]
    assert [o.misses for o in ours] == [o.misses for o in built_in]


@pytest.mark.parametrize("depth", [0, 2])
@pytest.mark.parametrize("method", ["__init__", "insert", "hit", "victim", "remove"])
def test_a_policys_exception_comes_out_of_replay(method, depth):
    def fail(*_):
        raise ZeroDivisionError("mine")

    with pytest.raises(ZeroDivisionError, match="mine"):
        um.replay(TRACE, type("Failing", (Lru,), {method: fail}), 10, depth=depth)


@pytest.mark.parametrize("answer", [None, "seven", -1, 10**6])
def test_a_wrong_victim_is_an_error(answer):
    with pytest.raises(um.PolicyError):
        um.replay(TRACE, type("Wrong", (Lru,), {"victim": lambda *_: answer}), 10)


def test_the_predicate_ends_with_its_call():
    policy = Lru()
    um.replay(TRACE, lambda: policy, 10)
    with pytest.raises(ValueError, match="only during"):
        policy.evictable(0)


def test_a_recording_replays_with_the_same_counts(tmp_path):
    manager = manager_of(16, record=tmp_path / "run.umtrace")
    array = manager.zeros((24, PAGE), "u1")
    array[:] = 1
    for _ in range(4):
        assert len(list(array.chunks(1))) == 24
    manager.finish_recording()
    (outcome,), stats = um.replay(tmp_path / "run.umtrace"), manager.stats()
    assert (outcome.misses, outcome.bytes_to_device) == (stats.faults, stats.bytes_to_device)
    assert outcome.evictions > 0


@pytest.mark.parametrize("warm_up", [3, "50%"])
def test_a_warm_up_is_left_out_of_the_counts(warm_up):
    (outcome,) = um.replay([1, 2, 3, 1, 2, 4], "lru", 3, warm_up=warm_up)
    assert (outcome.requests, outcome.misses) == (3, 1)


def test_keywords_name_the_columns_and_the_outcome_says_how_they_were_read(tmp_path):
    path = tmp_path / "disks.csv"
    path.write_text("disk,lba,len,io\n0,8,16,0\n1,8,8,1\n0,16,8,0\n")
    with pytest.raises(um.InvalidInputError, match=r"line 2: .*--count len"):
        um.replay(path, column="lba")
    (outcome,) = um.replay(
        path, "lru", 1, column=["disk", 2], unit=512, count="len", op="io", ops="0=read,1=write"
    )
    assert (outcome.requests, outcome.bytes_to_host) == (4, 4096)
    assert "3 distinct pages of 4 KiB, read as csv with --column disk,lba" in outcome.reading


def test_bad_traces_and_policies_are_refused():
    with pytest.raises(um.InvalidInputError):
        um.replay([])
    with pytest.raises(um.InvalidInputError, match="page id"):
        um.replay([1, -2])
    with pytest.raises(TypeError, match="class"):
        um.replay(TRACE, Lru())


@pytest.mark.parametrize("depth", [0, 2])
def test_a_policy_learns_of_origins_writes_and_dirty_pages(tmp_path, depth):
    heard = []
    hooks = {
        hook: lambda _, *given, hook=hook: heard.append((hook, *given))
        for hook in ("locate", "will_write", "mark_dirty")
    }
    (tmp_path / "t.csv").write_text(f"page,op\n7,r\n{1 << 60},w\n7,w\n7,w\n")
    um.replay(tmp_path / "t.csv", type("Curious", (Lru,), hooks), 8, depth=depth)
    assert heard == [
        ("locate", 0, 0, 7),
        ("locate", 1, 0, 1 << 60),
        *[("will_write", 1), ("mark_dirty", 1, True)],
        *[("will_write", 0), ("mark_dirty", 0, True), ("will_write", 0)],
    ]


def test_a_built_in_policy_takes_parameters():
    usual, other = um.replay(TRACE, ["s3fifo", "S3FIFO:small=0.5"], 10)
    assert other.policy == "s3fifo:small=0.5" and other.misses != usual.misses
    with pytest.raises(um.InvalidInputError, match="it takes small, ghost, hits"):
        um.replay(TRACE, "s3fifo:tiny=0.5", 10)
