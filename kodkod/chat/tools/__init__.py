"""Tool calls: the formats that models write them in, and the grammars that force one."""
