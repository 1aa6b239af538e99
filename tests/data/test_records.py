import numpy as np

from orchestrator.data.records import RecordFile, write_records


def test_record_file_preserves_shapes_and_dtypes(tmp_path):
    values = np.random.default_rng(0).normal(size=(5, 3, 4, 6)).astype(np.float32)
    records = [[values.T, np.array(3)], [np.zeros((0, 4), np.float16), np.array([True])]]
    write_records(tmp_path / "r.bin", records)
    for record_index, record in enumerate(records):
        for actual, expected in zip(RecordFile(tmp_path / "r.bin")[record_index], record, strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


def test_write_records_uses_the_stored_layout(tmp_path):
    write_records(tmp_path / "r.bin", [[np.uint8([[1, 2]]), np.array(3, "<i2")]])
    assert (tmp_path / "r.bin").read_bytes() == b"\x01\x02\x03\x00"
    assert (tmp_path / "r.json").read_text() == '[[[0,"|u1",[1,2]],[2,"<i2",[]]]]'
