"""Further lanes, whose jobs must keep to rules: limits, rates, priorities, `after`, ids, cancels.

`plan` is their shape. Child processes load `lanes`, `app` and `producer`, but never with the
released code. `history` reads the ledger for the checks in `limits` and `outcomes`.
"""
