"""From a call in Python to a bound `ensemble` equation.

`api` makes an `Ensemble` of `options`. A call of it enters `dispatch`, which looks for
a compiled program for its `arguments`. Failing that, `staging` turns the member's
Python into jaxprs, mapped as `axes` finds and with a `prelude` set apart, and
`launching` binds those to arrays. A member that cannot be staged goes to `plain_vmap`.
"""
