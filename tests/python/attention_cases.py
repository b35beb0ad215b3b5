"""The table of attention cases. `QUICK` takes each value at least once, and `full` is the whole grid."""

import dataclasses
import itertools
import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    form: str  # dense, qkv and kv (packed), varlen, or a cache: bsnh, bnsh or paged
    batch: int
    queries: int
    keys: int  # of a cache, its capacity
    heads: tuple[int, int]  # query and KV
    size: int
    causal: bool = False
    top_left: bool = False
    window: tuple[int, int] | None = None
    past: int | None = None  # of each sequence in a cache, before the queries are appended; None for random
    rotary: str | None = None  # halves or adjacent
    partial: bool = False  # rotates only half of the head
    packed: bool = False  # the new tokens are slices of one array
    page: int = 64
    softcap: float = 0
    alibi: bool = False
    sinks: bool = False
    bias: bool = False
    padding: bool = False

    @property
    def is_cache(self):
        return self.form in ("bsnh", "bnsh", "paged")

    def __str__(self):
        words = [
            self.form,
            f"b{self.batch}",
            f"{self.queries}x{self.keys}",
            "{}over{}".format(*self.heads),
            f"d{self.size}",
        ]
        for field in dataclasses.fields(self)[6:]:
            if (value := getattr(self, field.name)) != field.default:
                words.append(
                    field.name
                    + (
                        ""
                        if value is True
                        else "_".join(map(str, value))
                        if isinstance(value, tuple)
                        else f"_{value}"
                    )
                )
        return "-".join(words)


QUICK = [
    Case("qkv", 1, 97, 97, (1, 1), 32),
    Case("qkv", 2, 128, 128, (3, 3), 40, causal=True),
    Case("qkv", 1, 257, 257, (2, 2), 64, causal=True),
    Case("dense", 2, 1, 128, (3, 3), 16),
    Case("dense", 2, 113, 211, (1, 1), 256),
    Case("dense", 1, 113, 203, (6, 3), 80, causal=True),
    Case("dense", 1, 200, 70, (2, 1), 96, causal=True),
    Case("dense", 1, 70, 200, (2, 1), 128, causal=True, top_left=True),
    Case("dense", 1, 300, 300, (2, 2), 64, window=(70, 20)),
    Case("dense", 2, 19, 90, (14, 2), 128, causal=True),
    Case("dense", 1, 35, 67, (3, 1), 59, causal=True),
    Case("dense", 2, 2, 140, (2, 2), 111),
    Case("kv", 1, 50, 130, (4, 2), 160, causal=True, softcap=5),
    Case("kv", 2, 40, 100, (4, 1), 192, causal=True, alibi=True),
    Case("dense", 2, 66, 66, (2, 2), 224, sinks=True, window=(9, 0)),
    Case("dense", 3, 77, 77, (2, 2), 64, padding=True),
    Case("dense", 2, 45, 131, (4, 2), 32, bias=True),
    Case(
        "dense",
        2,
        50,
        140,
        (6, 2),
        128,
        causal=True,
        softcap=50,
        alibi=True,
        sinks=True,
        bias=True,
        padding=True,
    ),
    Case("varlen", 5, 150, 150, (4, 2), 64, causal=True),
    Case("varlen", 37, 20, 70, (2, 1), 32),
    Case("varlen", 3, 100, 200, (3, 1), 128, window=(30, 0), alibi=True),
    Case("varlen", 4, 1, 300, (8, 1), 256, causal=True, sinks=True),
    Case("bnsh", 5, 1, 2048, (32, 8), 256, causal=True, past=227, rotary="halves", packed=True),
    Case("bsnh", 5, 1, 2048, (32, 8), 256, causal=True, past=227, rotary="halves", packed=True),
    Case("bnsh", 3, 35, 78, (9, 3), 16, causal=True, past=0, rotary="adjacent"),
    Case("bsnh", 3, 1, 799, (4, 4), 128, causal=True, window=(100, 0), softcap=50),
    Case("bsnh", 1, 41, 339, (6, 6), 80, causal=True, rotary="adjacent", partial=True, packed=True),
    Case("bsnh", 2, 3, 128, (6, 3), 64, rotary="halves", partial=True),
    Case("paged", 3, 1, 1024, (7, 1), 128, causal=True, rotary="adjacent"),
    Case("paged", 2, 70, 512, (7, 1), 64, causal=True, page=16),
    Case("paged", 2, 40, 1536, (2, 1), 32, causal=True, page=768, window=(300, 0)),
    Case("paged", 2, 20, 100, (4, 2), 96, causal=True, page=5),
]

SIZES = [32, 40, 64, 80, 96, 128, 160, 192, 224, 256]


def pairwise(**axes):
    """Enough combinations that every two values of different axes meet. The same ones every time."""
    chance = random.Random(0)

    def pairs(combination):
        return set(itertools.combinations(enumerate(combination), 2))

    values = list(axes.values())
    unmet = {
        ((i, a), (j, b))
        for i, j in itertools.combinations(range(len(values)), 2)
        for a in values[i]
        for b in values[j]
    }
    while unmet:
        tries = [[chance.choice(axis) for axis in values] for _ in range(50)]
        best = max(tries, key=lambda combination: len(pairs(combination) & unmet))
        if pairs(best) & unmet:
            unmet -= pairs(best)
            yield dict(zip(axes, best, strict=True))


def full():
    lengths = [97, 128, 200, 256, 257, 384, 512, 768, 1024, 1025, 2048]
    for batch, length, heads, size in itertools.product([1, 5], lengths, [1, 6, 16], SIZES):
        yield Case("qkv", batch, length, length, (heads, heads), size)

    extents = [
        (113, 203),
        (128, 217),
        (113, 211),
        (108, 256),
        (256, 512),
        (512, 256),
        (1024, 1024),
        (1023, 1024),
        (1024, 1023),
        (2048, 2048),
    ]
    for chosen in pairwise(
        extent=extents,
        size=SIZES,
        batch=[1, 5],
        heads=[(1, 1), (6, 6), (16, 16)],
        causal=[False, True],
        form=["dense", "kv", "varlen"],
    ):
        queries, keys = chosen.pop("extent")
        yield Case(queries=queries, keys=keys, **chosen)

    phases = [  # the batches, and the queries, capacity and past
        ([1, 3, 5], [(length, 2 * length + 8, 0) for length in (35, 127, 200, 240, 2000)]),
        ([1, 3, 5], [(1, capacity, None) for capacity in (128, 256, 339, 799, 800, 1024, 2048, 5000)]),
        (
            [1],
            [
                (*pair, None)
                for pair in [
                    (1, 128),
                    (32, 128),
                    (128, 2048),
                    (1235, 5000),
                    (40, 800),
                    (1, 256),
                    (2, 799),
                    (41, 2048),
                ]
            ],
        ),
    ]
    chance = random.Random(1)
    for batches, extents in phases:
        for chosen in pairwise(
            extent=extents,
            size=SIZES,
            batch=batches,
            heads=[(6, 6), (6, 3), (9, 9), (9, 3)],
            window=[False, True],
            rotary=[None, "halves", "adjacent"],
            packed=[False, True],
            softcap=[0, 50],
            sinks=[False, True],
            form=["bsnh", "bnsh", "paged"],
        ):
            queries, keys, past = chosen.pop("extent")
            window = (chance.randrange(keys), 0) if chosen.pop("window") else None
            yield Case(queries=queries, keys=keys, past=past, causal=True, window=window, **chosen)
