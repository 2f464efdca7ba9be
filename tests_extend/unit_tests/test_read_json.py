"""JSON files in the forms that people save."""

import pytest

from mindspeed_tp.hf.hub import MAX_NESTING, read_json


@pytest.fixture
def read(tmp_path):
    def read_back(text, encoding="utf-8"):
        (tmp_path / "config.json").write_bytes(text.encode(encoding))
        return read_json(tmp_path / "config.json")

    return read_back


def nested(levels):
    return '{"a": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_what_windows_editors_save(read, encoding):
    assert read('{\r\n"heads": 9\r\n}\r\n', encoding) == {"heads": 9}


def test_a_repeated_key_must_have_one_value(read):
    assert read('{"heads": 9, "heads": 9}') == {"heads": 9}
    with pytest.raises(ValueError, match="gives factor twice, as 2 and None"):
        read('{"rope": {"factor": 2, "factor": null}}')


@pytest.mark.parametrize("levels", [MAX_NESTING + 1, 100_000])
def test_nesting_has_a_limit(read, levels):
    assert "a" in read(nested(MAX_NESTING))
    with pytest.raises(ValueError, match="more than 100 levels deep"):
        read(nested(levels))
