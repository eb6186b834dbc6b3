from benchmarks.report import markdown
from benchmarks.results import Comparison, Result, Trial


def result(title, **rates):
    trials = [Trial(name, "1.0", 100_000_000, 0.5, 150_000_000, *pair) for name, pair in rates.items()]
    return Result.best_of(title, trials)


def report(**results):
    return markdown(Comparison("model", "rtn", "cpu", 2, ["torch 2"], 256, 48, 2, 20e9, results))


def test_ours_is_compared_with_a_peers_best_round_and_setting_in_each_phase():
    peer = result("Peer", flash=([400, 500], [40, 30]), plain=([300, 200], [45, 50]))
    text = report(peer=peer, ours=result("Ours", default=([1000, 900], [150, 140])))
    assert "| Peer | 500.0 | 50.0 | 2.00x | 3.00x | 25% | 100.0 | 0.50 | 150 | 1.50x |" in text
    assert "Peer: the prompt was fastest with flash, decode with plain." in text


def test_columns_appear_only_when_they_were_measured():
    peer = result("Peer", default=([1], [1]))
    assert "KL" not in report(peer=peer)
    assert "Ours" not in report(peer=peer)
    peer.kl = 0.1234
    assert "| 0.123 |" in report(peer=peer)
