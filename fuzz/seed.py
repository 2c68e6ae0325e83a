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
            (HERE.parent / "um-lab/tests/data/packed-v2.umtrace").read_bytes(),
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
