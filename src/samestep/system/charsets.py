"""The encoding of a table that a person has saved."""

import math

# charset_normalizer's names with Python's codecs. Most UTF-8 is valid Windows-1252 too, so the first that fits counts.
_CODECS = {"utf_8": "utf-8-sig", "utf_16": "utf-16", "cp1252": "cp1252"}


def encoding_of(data: bytes) -> str:
    from charset_normalizer import from_bytes

    # Its threshold is for prose, and would refuse a table of numbers and short names.
    matches = from_bytes(data, cp_isolation=list(_CODECS), threshold=math.inf, preemptive_behaviour=False)
    fitting = [match.encoding for match in matches]
    return _CODECS[min(fitting, key=list(_CODECS).index, default="utf_8")]
