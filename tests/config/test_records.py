import json

import pytest

from jaxrig._config.caching.records import Store

KEY = {"kernel": "chi2", "shape": (1, 2)}


def read(store, key=KEY):
    with store.record(key) as record:
        return record.read()


def write(store, value, key=KEY):
    with store.record(key) as record:
        record.write(value)


def test_format_1_opens(tmp_path):
    text = '{"format": 1, "key": {"kernel": "chi2", "shape": [1, 2]}, "value": [7]}'
    (tmp_path / "dc7b568fd9248a228d4be04b8c894600.json").write_text(text)
    assert read(Store(tmp_path)) == [7]
    assert read(Store(tmp_path), {"kernel": "cstat"}) is None
    assert Store(tmp_path).items() == [(json.loads(text)["key"], [7])]


@pytest.mark.parametrize(
    "damage",
    [b"", b'{"format": 1, "key"', b"\xff\xfe\x00", b"[1]", b'{"format": 2, "key": {}, "value": 1}'],
)
def test_a_damaged_record_is_replaced(tmp_path, damage):
    store = Store(tmp_path)
    write(store, 1)
    (path,) = tmp_path.glob("*.json")
    path.write_bytes(damage)
    assert (read(store), store.items()) == (None, [])
    write(store, 2)
    assert read(store) == 2


def test_with_nowhere_to_write(tmp_path, caplog):
    (tmp_path / "file").touch()
    for store in Store(None), Store(tmp_path / "file" / "tuning"):
        write(store, 1)
        assert (read(store), store.items()) == (None, [])
    assert "cannot be kept in" in caplog.text


def test_concurrent_writers_lose_nothing(fresh):
    script = fresh.script("""
        import pathlib, time
        from jaxrig._config.caching.records import Store
        for _ in range(20):
            with Store(pathlib.Path("tuning")).record({"shared": 1}) as record:
                count = record.read() or 0
                time.sleep(0.005)
                record.write(count + 1)
    """)
    for process in [fresh.start(script) for _ in range(3)]:
        assert process.communicate(timeout=120) == ("", "")
    assert read(Store(fresh.folder / "tuning"), {"shared": 1}) == 60
