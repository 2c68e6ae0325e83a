#!/usr/bin/env python3
"""Writes a valid input of each format into fuzz/corpus, for the fuzzers to start from."""

import gzip
import io
import json
import lzma
import struct
import zipfile
from pathlib import Path

HERE = Path(__file__).parent


def npy() -> bytes:
    header = b"{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }\n"
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header + bytes(24)


def npz() -> bytes:
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr("t.npy", npy(), zipfile.ZIP_DEFLATED)
        archive.writestr("u.npy", npy().replace(b"(2, 3)", b"(6,)  "))
    return out.getvalue()


def safetensors() -> bytes:
    header = json.dumps({"t": {"dtype": "F16", "shape": [2, 3], "data_offsets": [0, 12]}}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(12)


def recording() -> bytes:
    """Two devices of four 16-byte pages, and a record of every kind."""
    header = b"\x89UMTRACE" + bytes([1, 16, 1, 0, 3, 2, 64, 64]) + b"\x03sim\x04auto\x04auto"
    records = [
        [1, 0, 127, 0],
        [3, 2, 1, 1, 0, 100, 1],
        [4, 0],
        [14, 0, 1],
        [3, 2, 0, 2, 8, 9, 0, 40, 30, 2],
        [5, 3, 0, 2, 1],
        [4, 0],
        [7, 0, 40, 2],
        [11, 0, 16, 3, 1, 1],
        [8, 0, 50],
        [9, 0, 20],
        [12, 0, 32],
        [10, 0, 32, 0, 64],
        [2, 0],
        [1, 0, 127, 4],
        [6, 0, 70],
        [2, 0],
        [1, 0, 127, 2],
        [3, 2, 1, 1, 0, 70, 0],
        [13, 0, 16, 0],
        [0],
    ]
    return header + b"".join(map(bytes, records))


PAGE = 64
REGION = 1 << 44


class Recording:
    """A recording in format 2, of one device that packs. An odd seed has its outcomes made up."""

    def __init__(self, frames: int, seed: int) -> None:
        self.out = bytearray(b"\x89UMTRACE")
        self.last_start = 0
        self.add(2, PAGE, 2, seed, 9, 1, frames * PAGE)
        self.out += b"\x03sim\x04auto\x04auto"

    def add(self, *fields: int | range) -> None:
        """Adds numbers, and ranges as spans."""
        for field in fields:
            if isinstance(field, range):
                step, self.last_start = field.start - self.last_start, field.start
                self.add(2 * step if step >= 0 else -2 * step - 1, len(field))
                continue
            while field >= 0x80:
                self.out.append(field & 0x7F | 0x80)
                field >>= 7
            self.out.append(field)

    def use(self, span: range, location: int, access: int) -> None:
        self.add(3, 2, location, 1, span, access, 4, 0)

    def end(self) -> bytes:
        return bytes(self.out) + b"\0"


def pages(first: int, count: int = 1, region: int = 0) -> range:
    start = region * REGION + first * PAGE
    return range(start, start + count * PAGE)


def beyond_memory(seed: int) -> bytes:
    """Sweeps that pack, and then rows, a writable file and more data than the host holds."""
    recording = Recording(8, seed)
    recording.add(15, 24 * PAGE, 1, 1, 0, 48 * PAGE, 0, 21, 1, 4 * PAGE, 0)
    for turn in range(36):
        recording.use(pages(turn % 12), 1, int(turn < 24))
        recording.add(31, turn // 2, pages(turn % 12, 0), 30)
    recording.add(30, 2, 1, 1, pages(2, 3), 0, 2, pages(2, 0), 8, pages(4, 0), 200, 4, 0)
    recording.use(pages(0, 2, region=1), 1, 1)
    recording.add(16, 3 * PAGE)
    for turn in range(12):
        recording.use(pages(12 + 3 * turn, 3), 0, 2)
        recording.add(18, 18 + turn, int(turn != 5))
    recording.add(19, 20, pages(0, 4, region=1), 17, 3 * PAGE)
    recording.use(pages(10, 6), 1, 0)
    recording.add(2, 1, 2, 0)
    return recording.end()


def heap(planned: int) -> bytes:
    """Three steps of a program whose blocks exceed the budget."""
    recording = Recording(18, 1)
    recording.add(15, 40 * PAGE, 0, 1, 0, 64 * PAGE, 1, 32, 0, 40 * PAGE, planned)
    recording.add(33, pages(0), 35, pages(0))
    blocks = [pages(1 + 4 * n, 4) for n in range(7)]
    for launch in range(21):
        block, earlier = blocks[launch % 7], blocks[launch % 7 - 1]
        if launch < 7 or block is blocks[6]:
            recording.add(33, block)
        recording.add(36, *bytes([launch % 7] * 8), 2, earlier, 0, block, 1, 37, 38, launch, 99)
        if block is blocks[6]:
            recording.add(34, block)
    recording.add(2, 0)
    return recording.end()


def main() -> None:
    traces = [
        b"1\n2\n*\n0x3\n",
        b'title\nAddress;"Size";op\n0x1000;8192;W\n4096;1;r\n',
        b'{"page": 1, "write": true}\n{"page": "0x2"}\n',
        b"".join(struct.pack("<IQIq", n, n % 3, 1, -1) for n in range(5)),
        b"4,1,2,-;s,\n4,2,3,-;f,7fb144000000,16,0,1,2,1,0,0,0,127,1,0,1,63\n4,3,4,-;b,\n",
        gzip.compress(b"page\n1\n2\n"),
        lzma.compress(b"url\n/a\n/b\n", preset=0),
        npy().replace(b"<f4", b"<i4").replace(b"(2, 3)", b"(6, 1)"),
        "page,count\n1,1\n".encode("utf-16"),
        b"128166372003061629,hm,0,Read,4096,12288,41\n128166372003061700,hm,1,Write,0,512,9\n",
        b"0,20,8192,r,0.5\n1,20,512,W,0.75\n",
        b"40 3 0 7\n42 2 0 8\n",
        b"0,a:b,5,80,2,get,0\n0,a,c,5,9,1,set,60\n1,a:b,5,0,2,delete,0\n",
        b"key,op,size,op_count,key_size\n9f,GET,1,2,3\n9f,DELETE,1,1,3\n",
        b'[\n{"layer": 0, "hash_ids": [1, "a"]},\n{\n"layer": 1,\n"hash_ids": []\n}\n]\n',
        b"==7== Lackey\nI  04001000,3\n M 04001ffe,4\n",
        b"0x4005d0: W 0x7ffd00001008\n#eof\n",
        b'# disk, offset, size, op\n"a\nb", 0, 4KiB, w\nc, 0, 1, trim\n',
        b"[ 1.5] s,\n[ 1.6] f,7fb144000000,16,0,1,2,1,0,0,0,127,1,0,1,63\n",
    ]
    datasets = [
        npy(),
        (struct.pack("<i", 2) + bytes(8)) * 2,
        (struct.pack("<i", 2) + bytes(2)) * 2,
        struct.pack("<II", 2, 2) + bytes(16),
        safetensors(),
        npz(),
        struct.pack("<II", 2, 2) + bytes(4),
        b"1.5 GiB",
    ]
    seeds = {
        "trace": [b"\xff\0\0" + trace for trace in traces],
        "dataset": [bytes([n, 0]) + content for n, content in enumerate(datasets)],
        "recording": [
            recording(),
            *map(beyond_memory, [0, 1, 0x30301]),
            *map(heap, [0, 1]),
            *(file.read_bytes() for file in sorted(HERE.parent.glob("um-lab/tests/data/*-v2.*"))),
        ],
    }
    seeds["pack"] = [b"\x09\0\x01" + (HERE.parent / "um-pack/tests/mixed-v1.packed").read_bytes()]
    for target, inputs in seeds.items():
        folder = HERE / "corpus" / target
        folder.mkdir(parents=True, exist_ok=True)
        for number, content in enumerate(inputs):
            (folder / f"seed-{number}").write_bytes(content)


if __name__ == "__main__":
    main()
