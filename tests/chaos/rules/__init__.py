"""Further lanes, whose jobs must keep to rules: limits, rates, priorities, `after`, ids, cancels.

`plan` is their shape. Child processes load `lanes`, `app` and `producer`. `history` reads the
ledger for the checks in `limits` and `outcomes`.
"""
