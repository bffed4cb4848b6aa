"""Interprets the columns of a tabular drive log: which quantity each holds, in what unit, and with which sign.

`headers` guesses from the names and `cells` parses the values. `inference` then chooses among the guesses, by the plausibility
tests of `checks` and the measures of agreement of `comparison`. `timestamps` does the same for the time.
"""
