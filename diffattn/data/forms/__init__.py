"""Recognises what a row is, and accounts for each of its fields.

Faults are `ValueError`s in this package. The reader adds the file and line.
"""

from diffattn.data.forms.rows import EXPECTED_FIELDS, STREAMED, Reading, is_turn, may_hold_rows, records_of

__all__ = ["EXPECTED_FIELDS", "STREAMED", "Reading", "is_turn", "may_hold_rows", "records_of"]
