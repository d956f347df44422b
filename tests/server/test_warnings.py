import json

from omni_serve.server.warnings import Warnings


def test_each_is_kept_once_and_in_order_and_repeats_crowd_out_no_other():
    warnings = Warnings(headers := {})
    warnings.add([])
    assert headers == {}
    warnings.add(["b"] * 500)
    warnings.add(["a", "b"])
    assert warnings.all == json.loads(headers["x-omni-warnings"]) == ["b", "a"]


def test_the_header_is_short_and_plain_whatever_they_quote():
    warnings = Warnings(headers := {})
    warnings.add(f"{number}\r\n" + "😀" * 5000 for number in range(500))
    header = headers["x-omni-warnings"]
    assert len(header) <= 3000 and header.isascii() and header.isprintable()
    assert len(warnings.all) == 100 and json.loads(header)[0] == warnings.all[0][:200]
