"""What only an emulated CPU can show. cross.sh runs this."""

import os

from sennit import machine


def test_the_cpu_gets_its_fastest_instruction_set(monkeypatch):
    monkeypatch.delenv("SENNIT_ISA", raising=False)
    expected = os.environ["SENNIT_EXPECTED_ISAS"].split()
    assert machine.available_isas() == expected
    assert machine.isa() == expected[-1]
