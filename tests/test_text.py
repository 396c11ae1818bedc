import bz2
import gzip
import lzma
from itertools import zip_longest
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from solvemeter import InputError, text

PACKERS = [bytes, gzip.compress, bz2.compress, lzma.compress]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(
    st.lists(st.text("ab \N{MINUS SIGN}", max_size=5), max_size=80),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(PACKERS),
    st.integers(1, 4),
)
def test_any_readers_get_each_line_once(monkeypatch, lines, ending, encoding, pack, readers):
    monkeypatch.setattr(text, "BLOCK_BYTES", 64)
    monkeypatch.setattr(text, "_OVERLAP_BYTES", 32)
    # The name says nothing of the content.
    Path("a.gz").write_bytes(pack(ending.join(lines).encode(encoding)))
    shares = [text.blocks_for_reader(Path("a.gz"), reader, readers) for reader in range(readers)]
    blocks = (block for turn in zip_longest(*shares, fillvalue="") for block in turn)
    assert "".join(blocks) == "\n".join(lines)


@pytest.mark.parametrize("pack", PACKERS[1:])
def test_a_file_that_is_cut_short_is_called_so(pack):
    Path("a").write_bytes(pack(b"1 2 3\n" * 999)[:-9])
    with pytest.raises(InputError, match="truncated or damaged"):
        list(text.numbered_lines(Path("a")))


def test_a_stray_nul_does_not_make_a_file_binary():
    Path("a").write_bytes(b"% a\0b\n1 2 3\n")
    assert list(text.numbered_lines(Path("a"))) == [(1, "% a\0b"), (2, "1 2 3")]


@pytest.mark.parametrize("readers", [1, 2])
@pytest.mark.parametrize(
    ("filler", "limit"),
    [("\n", "lines"), (" % a\n", "lines"), (",,,\n", "lines"), (f"#{'a' * 999}\n", "characters")],
    ids=["blank", "comment", "empty row", "long comment"],
)
def test_comments_and_blank_lines_may_exceed_the_data_only_so_far(
    monkeypatch, readers, filler, limit
):
    monkeypatch.setattr(text, "MAX_FILLER_LINES", 100)
    monkeypatch.setattr(text, "MAX_FILLER_CHARACTERS", 10_000)
    data = f"{'1' * len(filler)}\n"
    Path("a").write_text((data + filler) * 200)
    assert "".join(text.blocks_for_reader(Path("a"), 0, readers)) == (data + filler) * 200
    Path("a").write_text((data + filler * 3) * (51 if limit == "lines" else 6))
    with pytest.raises(InputError, match=f"too many comments and blank lines.* {limit}"):
        list(text.blocks_for_reader(Path("a"), 0, readers))


def test_a_file_in_latin_1_is_refused_for_its_encoding():
    Path("sweep.toml").write_bytes("# café\n".encode("latin-1"))
    with pytest.raises(InputError, match="save it as UTF-8"):
        text.read_text(Path("sweep.toml"))
