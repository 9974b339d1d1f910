"""A short spell of each fuzzer, and the damaged files that need a check of their own."""

import io
import json
import re
import struct
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import native_cases
import numpy as np
import parser_cases
import pytest
import torch
from cheaper import slow

import sparseconv as sc
from sparseconv.backends import _native
from sparseconv.io.errors import explained


def test_every_operator_and_native_function_has_a_case():
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    assert {name for space, _, name in names if space == "sparseconv"} == {*native_cases.OPERATORS}
    functions = {name for name, value in vars(_native).items() if callable(value)}
    assert functions == {*native_cases.FUNCTIONS}


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
@pytest.mark.parametrize("cases", ["40", slow("150")])
def test_a_short_spell(cases):
    script = Path(__file__).with_name("fuzz.py")
    command = [sys.executable, script, "native", "parsers", "--seed", "0", "--cases", cases]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout
    assert len(re.findall(rf": {cases} cases, \d+ refused, 0 failed", printed)) == 2, printed


def test_the_files_are_valid_before_they_are_damaged(tmp_path):
    for suffix, contents in parser_cases.valid_files().items():
        for content in contents[: 1 if suffix == ".json" else None]:  # The weights are the first's.
            (path := tmp_path / f"settings{suffix}").write_bytes(content)
            parser_cases.parse(path, rewrites=True)


def valid(suffix, which=0):
    return parser_cases.valid_files()[suffix][which]


def patched(content, at, layout, value):
    return content[:at] + struct.pack(layout, value) + content[at + struct.calcsize(layout) :]


def laz(place, layout, value, which=0):
    """A LAZ file with one number changed. File 0 has layers, and file 3 chunks of any size."""
    content = valid(".laz", which)
    start, _, _, point_size = struct.unpack_from("<IIBH", content, 96)
    record = content.index(b"laszip encoded") + 52
    places = {
        "chunks": struct.unpack_from("<q", content, start)[0] + 4,
        "layer": start + 8 + point_size + 4,
        "scheme": record,
        "chunk size": record + 12,
        "item size": record + 36,
    }
    return patched(content, places[place], layout, value)


def npz(shape):
    header = {"descr": "<f8", "fortran_order": False, "shape": shape}
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as file, file.open("xyz.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, header)
    return stream.getvalue()


def pcd(count, points, encoding, body):
    header = f"FIELDS x y z h\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 {count}\nWIDTH {points}\n"
    return f"{header}POINTS {points}\nDATA {encoding}\n".encode() + body


def settings(**changes):
    return json.dumps(json.loads(valid(".json")) | changes).encode()


def ply(faces, body):
    header = parser_cases.MESH.format("binary_big_endian").replace("face 2", f"face {faces}")
    return header.replace("list int int", "list uint64 int").encode() + bytes(27) + body


DAMAGED = [
    (".las", lambda: patched(valid(".las"), 96, "<I", 2**32 - 1), "4,294,967,295 bytes"),
    (".laz", lambda: laz("chunks", "<I", 2**32 - 1), "counts more than it has room for"),
    (".laz", lambda: laz("layer", "<I", 2**32 - 1), r"chunk at byte [\d,]+ is damaged"),
    (".laz", lambda: laz("item size", "<H", 0), "compression is not for its points"),
    (".laz", lambda: laz("scheme", "<H", 1), "compression is not for its points"),
    (".laz", lambda: laz("scheme", "<H", 1, 3), "compression is not for its points"),
    (".npy", lambda: b"\x93NUMPY\2\0\xff\xff\xff\xff{", "array header"),
    (".npz", lambda: npz((10**12, 3)), "3,000,000,000,000 values"),
    (".npz", lambda: npz((-(10**9), -3)), "shape is"),
    (
        ".npz",
        lambda: patched(z := npz((10**8, 3)), z.index(b"PK\1\2") + 24, "<I", 2**32 - 2),
        "294 bytes",
    ),
    (".npz", lambda: patched(z := valid(".npz"), len(z) - 6, "<I", 2**31), "not a whole NPZ"),
    (".pcd", lambda: pcd(10**8, 1, "ascii", b"1 2 3 4\n"), "ends before the 1 points"),
    (".pcd", lambda: pcd(1, 2**27, "binary_compressed", struct.pack("<IIx", 1, 2**31)), "ends"),
    (".pcd", lambda: pcd(1, 1, "binary_compressed", struct.pack("<II40x", 40, 16)), "damaged"),
    (".ply", lambda: ply(1, b"\xff" * 8), "1 face rows"),
    (".ply", lambda: valid(".ply", 1).replace(b"face 2", b"face " + b"9" * 30), "999 face rows"),
    (".csv", lambda: b"x,y,z,1,2,3\n", "no line of numbers"),
    (".csv", lambda: b"x,y,z,1,2,3\n1,2\n", "no line from 2 on"),
    (".json", lambda: b"[]", "no 'format_version'"),
    (".json", lambda: b"[" * 10**5, "nested too deeply"),
    (".json", lambda: settings(classes=3), "classes must be a list"),
    (".json", lambda: settings(voxel_size=10**400), "voxel size must be"),
    (".json", lambda: settings(channels=["a" * 9999]), "channels must be an integer"),
    (".toml", lambda: b"ignore = " + b"[" * 10**5, "nested too deeply"),
    (".toml", lambda: b"a." * 2000 + b"a = 1", "over 500 dots"),
    (".toml", lambda: b"minutes = 1" + b"0" * 400, "minutes must be a number"),
]


@pytest.mark.parametrize(("suffix", "content", "message"), DAMAGED)
def test_damage_is_named(tmp_path, suffix, content, message):
    (path := tmp_path / f"settings{suffix}").write_bytes(content())
    with pytest.raises(ValueError, match=message) as raised:
        parser_cases.parse(path, rewrites=False)
    parser_cases.check_refusal(raised.value, path)


def test_a_laz_chunk_may_be_of_any_size(tmp_path):
    (path := tmp_path / "a.laz").write_bytes(laz("chunk size", "<I", 2**32 - 2))
    assert len(sc.io.read(path).points) == 30


@pytest.mark.parametrize("mark", "( ")
def test_long_titles_take_linear_time(tmp_path, mark):
    (path := tmp_path / "a.csv").write_text(f"# a{mark * 90_000}a\n1,2,3\n")
    start = time.thread_time()
    assert sc.io.read(path).points.tolist() == [[1, 2, 3]]
    assert time.thread_time() - start < 5


def test_a_panic_is_an_error_but_an_interrupt_is_not():
    with pytest.raises(ValueError, match="a: it is damaged"), explained("a"):
        raise type("PanicException", (BaseException,), {})("index out of bounds")
    with pytest.raises(KeyboardInterrupt), explained("a"):
        raise KeyboardInterrupt
