"""The colours. They are the terminal's own, to suit any theme.

Colour never carries a meaning alone: a word or a symbol says the same under NO_COLOR.
"""

ACCENT = "cyan"
GOOD = "green"
WARNING = "yellow"
BAD = "red"
QUIET = "dim"
SELECTED = "reverse cyan"
