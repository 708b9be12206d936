"""Further lanes, whose jobs must keep to rules: limits, rates, `after`, ids, cancels and more.

`plan` is their shape. Child processes load `lanes`, `app` and `producer`. `history` reads the
ledger for the checks in `limits`, `outcomes`, `flow` and `steps`.
"""
