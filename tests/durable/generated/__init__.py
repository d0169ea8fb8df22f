"""Generates programs and histories from a seed, and checks that no resume repeats an effect.

`programs`, `edits` and `histories` make plain data. `attempts` kicks a program off once, with what
`building` and `model` make of it. `checks` takes a seed through its history and judges it.

Only `attempts`, `building` and `model` import the library, and only names that its first release
has, so that an attempt can run in a process that uses another checkout.
"""
