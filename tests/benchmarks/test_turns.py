from benchmarks import turns


def test_a_peer_outlasts_one_slow_run_but_not_two(monkeypatch):
    monkeypatch.setattr(turns, "SETTLE_SECONDS", 0)
    speeds = {"Sennit": [1, 1, 1], "steady": [10, 10, 10], "unlucky": [7, 12, 12], "slow": [7, 7, 7]}
    rates = turns.take_turns({name: iter(each).__next__ for name, each in speeds.items()}, rounds=3)
    assert rates == speeds | {"slow": [7, 7]}
    assert turns.fastest_peer(rates) == 12
