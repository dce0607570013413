"""kbit within other tools."""
