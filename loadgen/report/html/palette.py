"""Colours that read on a light page and on a dark one, and apart for colour-blind readers."""

SLATE = "#66758c"
PALE_SLATE = "#b4bdcb"
BLUE = "#3d72d9"
PALE_BLUE = "#a3bef0"
TEAL = "#3aa99b"
YELLOW = "#efd36e"
ORANGE = "#f0a05a"
RED = "#dc6458"
PURPLE = "#8659c4"
GREY = "#8892a2"

SERIES = (SLATE, BLUE, ORANGE, TEAL, PURPLE, RED, YELLOW, PALE_BLUE)
REUSE = {"full": TEAL, "one block short": YELLOW, "partial": ORANGE, "none": RED}
GAUGES = {"kv_usage": BLUE, "preemptions": RED, "waiting": SLATE, "watts": ORANGE}
