from orchestrator.data.index import shuffle_samples, split_holdout
from orchestrator.storage.hashing import compute_digest

IDS = [compute_digest(index % 40) for index in range(50)]


def test_split_holdout_keeps_duplicates_together_in_any_file_order():
    def split_ids(ids):
        return [{ids[index] for index in sample_indices} for sample_indices in split_holdout(ids, 0.25)]

    calibration, evaluation = split_ids(IDS)
    assert (len(calibration), len(evaluation), len(calibration | evaluation)) == (30, 10, 40)
    assert split_ids(IDS[::-1]) == [calibration, evaluation]


def test_shuffle_samples_depends_on_seed_but_not_on_file_order():
    def shuffle_ids(ids, seed):
        return [ids[index] for index in shuffle_samples(ids, range(50), seed)]

    assert shuffle_ids(IDS, 0) == shuffle_ids(IDS[::-1], 0) != shuffle_ids(IDS, 1)
    assert sorted(shuffle_ids(IDS, 1)) == sorted(IDS)
